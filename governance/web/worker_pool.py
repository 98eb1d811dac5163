"""Worker processes for CPU-bound requests, which would otherwise hold the GIL while pages are served."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import cache, partial
from typing import Concatenate

from anyio import Semaphore

from governance.web.errors import Problem, convert_to_problem
from governance.workers import create_worker
from governance.workspace import Location, Workspace

WORKER_NICENESS = 5
_CRASH_MESSAGE = (
    "the worker process stopped; the request was recorded completely or not at all, so it is safe to retry. "
    "If it stops again, an uploaded Parquet file is damaged or the server lacks memory"
)


class WorkerPool:
    """Up to `worker_count` processes for `workspace`. Each has its own executor, to isolate a crash."""

    def __init__(self, workspace: Workspace, worker_count: int) -> None:
        self._location = workspace.get_location()
        self._semaphore = Semaphore(worker_count)
        self.idle_workers: list[ProcessPoolExecutor] = []

    async def run_task[**P, T](
        self,
        task: Callable[Concatenate[Workspace, P], T],
        workspace: Workspace,
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Call `task(workspace, *args, **kwargs)` in a worker process, as the same account."""
        roles = workspace.roles or frozenset()
        call = partial(_run_in_worker, self._location, workspace.actor["name"], roles, task, *args, **kwargs)
        async with self._semaphore:
            if self.idle_workers:
                worker = self.idle_workers.pop()
            else:
                worker = create_worker(partial(os.nice, WORKER_NICENESS))
            try:
                result: T | Problem = await asyncio.wrap_future(worker.submit(call))
            except BrokenExecutor:
                raise Problem(503, _CRASH_MESSAGE) from None
            self.idle_workers.append(worker)
        if isinstance(result, Problem):
            raise result
        return result

    def close(self) -> None:
        """Shut down the idle workers."""
        while self.idle_workers:
            self.idle_workers.pop().shutdown()


@cache
def _open_workspace(location: Location) -> Workspace:
    return Workspace.open_location(location)


def _run_in_worker[T](
    location: Location,
    account_name: str,
    roles: frozenset[str],
    task: Callable[..., T],
    /,
    *args: object,
    **kwargs: object,
) -> T | Problem:
    try:
        return task(_open_workspace(location).with_principal(account_name, roles), *args, **kwargs)
    except Exception as error:
        # An exception that cannot be unpickled would break the executor, so a `Problem` is returned.
        return convert_to_problem(error, location.home)
