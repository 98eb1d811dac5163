"""Request bodies: each has a size limit, and uploaded files are written only inside the workspace."""

from collections.abc import AsyncGenerator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import Form, HTTPException, Request, UploadFile
from fastapi.concurrency import run_in_threadpool
from pydantic import ConfigDict
from starlette.datastructures import FormData

from governance.base_models import ConfigModel
from governance.web.multipart import parse_multipart
from governance.workspace import Workspace

BYTES_PER_MB = 10**6

FormText = Annotated[str, Form()]


class RequestModel(ConfigModel):
    """The base class of request schemas. FastAPI warns about models whose validators are built lazily."""

    model_config = ConfigDict(defer_build=False)


class SizeLimitedRequest(Request):
    """A `request` that fails as soon as its Content-Length or its received body exceeds `max_megabytes`.

    Starlette keeps a body of up to 1 MB in memory, so only an `UploadRequest` may have a higher limit.
    """

    def __init__(self, request: Request, max_megabytes: int = 1) -> None:
        super().__init__(request.scope, request.receive)
        self.max_megabytes = max_megabytes
        content_length = self.headers.get("content-length", "")
        self._check_size(int(content_length) if content_length.isdecimal() else 0)

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self.max_megabytes * BYTES_PER_MB:
            raise HTTPException(413, f"the request is larger than the limit of {self.max_megabytes:,} MB")

    async def stream(self) -> AsyncGenerator[bytes]:
        """Yield the body's chunks, and enforce the size limit."""
        byte_count = 0
        async for chunk in super().stream():
            byte_count += len(chunk)
            self._check_size(byte_count)
            yield chunk


class UploadRequest(SizeLimitedRequest):
    """A multipart request whose files are written to `directory`."""

    directory: Path

    async def form(self, **_: Any) -> FormData:  # type: ignore[override]
        """Parse the multipart body. Reject a field that occurs more than once."""
        content_type = self.headers.get("content-type", "")
        if not content_type.lower().startswith("multipart/form-data"):
            raise HTTPException(415, "the Content-Type header must be multipart/form-data")
        form = await parse_multipart(content_type, self.stream(), self.directory)
        if len(form.multi_items()) > len(form):
            raise HTTPException(422, "a form field is duplicated; send one file of each kind in a request")
        return form


def rename_upload(upload: UploadFile, role: str) -> Path:
    """Rename the file of `upload` to `role` and return its path. Its original name may identify a patient."""
    path = Path(upload.file.name)
    return path.replace(path.with_name(role))


@asynccontextmanager
async def create_scratch_directory(workspace: Workspace) -> AsyncGenerator[Path]:
    """Create a private directory in `workspace`, and delete it on exit.

    If the server is killed first, the next submission deletes it.
    """
    stack = ExitStack()
    try:
        yield await run_in_threadpool(stack.enter_context, workspace.store.create_scratch_directory())
    finally:
        await run_in_threadpool(stack.close)
