"""The interface and the registry of data sources.

A new source needs a module with a `Source` class, a `SourceSettings` subclass that is a field of
`DeviceSettings`, and an item in `SOURCE_TYPES`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from governance.daemon.job_runner import JobRunner
from governance.daemon.jobs import Job
from governance.daemon.settings import DeviceSettings, DirectorySettings, SourceSettings, SqlSettings
from governance.daemon.sources.directory import DirectorySource
from governance.daemon.sources.sql import SqlSource


class Source(Protocol):
    """Where the batches and labels of one device come from."""

    def list_jobs(self) -> Sequence[Job]:
        """Return the jobs that submit this source's data, in the order in which one cycle runs them."""

    def has_pending_data(self) -> bool:
        """Return whether data is due but not yet submitted. A scheduled report waits for it."""


# Each constructor receives the job runner, the device's id and the source's settings.
SOURCE_TYPES: dict[type[SourceSettings], Callable[[JobRunner, str, Any], Source]] = {
    DirectorySettings: DirectorySource,
    SqlSettings: SqlSource,
}


def create_sources(runner: JobRunner, device: str, settings: DeviceSettings) -> list[Source]:
    """Return the sources that `settings` configures for `device`, to run through `runner`."""
    return [SOURCE_TYPES[type(source)](runner, device, source) for source in settings.sources]
