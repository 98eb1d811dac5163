"""The schema of daemon.toml. Relative paths are resolved against the workspace directory."""

import os
from datetime import date, datetime, timedelta, tzinfo
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, model_validator

from governance.base_models import ConfigModel
from governance.daemon.cron import CRON_BY_INTERVAL, iter_run_times, parse_cron_expression, parse_interval
from governance.errors import RefusedError, suggest_nearest
from governance.evidence.remote import Location
from governance.evidence.sources import is_uri
from governance.evidence.store import STORE_DIRECTORY
from governance.filesystem import URI_PREFIX, expand_user_path
from governance.ingest.readers.sql import check_url, list_parameters
from governance.periods import MICROSECOND
from governance.policy.schema import Id
from governance.toml_files import read_text, read_toml
from governance.workspace import Workspace
lazy from governance.audit.timestamps import read_certificates, validate_url

SETTINGS_FILENAME = "daemon.toml"

UrgentEvent = Literal[
    "alarm", "review", "reject", "refusal", "overdue", "failure", "verification", "late_rows"
]
NotificationEvent = Literal[UrgentEvent, "approval", "undetermined", "signature", "policy", "report"]

_DEFAULT_OVERDUE_DAYS = 45
_OVERDUE_DAYS_BY_CRON = dict(zip(CRON_BY_INTERVAL.values(), (3, 10, 45, 120, 400), strict=True))
_WORKSPACE_SUBDIRECTORIES = (STORE_DIRECTORY, "inbox", "accepted", "refused", "daemon")


def _validate_timezone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except KeyError, ValueError, OSError:
        raise ValueError("is not a time zone; expected an IANA name such as Europe/Stockholm") from None


CronExpression = Annotated[str, AfterValidator(parse_cron_expression)]
Interval = Annotated[str, AfterValidator(parse_interval)]
DayCount = Annotated[int, Field(ge=0, le=3650)]
UserPath = Annotated[Path, AfterValidator(expand_user_path)]


class SecretReference(ConfigModel):
    """The location of a secret. The patterns keep a secret that was pasted here out of error messages."""

    env: str | None = Field(None, pattern=r"^\w+$")
    file: str | None = Field(None, pattern=r"^[^:@]+$")

    @model_validator(mode="before")
    @classmethod
    def _reject_inline_secret(cls, value: Any) -> Any:
        if not isinstance(value, dict) or len(value) != 1:
            raise ValueError('a secret cannot be inline; expected { env = "NAME" } or { file = "PATH" }')
        return value

    def read_secret(self, home: Path) -> str:
        """Return the secret. A relative `file` is resolved against `home`."""
        text = read_text(home / expand_user_path(self.file)) if self.file else os.getenv(str(self.env), "")
        if not text.strip():
            location = self.file or f"the environment variable {self.env}"
            raise RefusedError(f"{location} is empty or unset; expected a URL")
        return text.strip()


class ScheduleSettings(ConfigModel):
    """When a job runs."""

    schedule: CronExpression = "0 3 * * *"
    timezone: Annotated[str, AfterValidator(_validate_timezone)] | None = None

    def get_next_run_time(self, after: datetime, default_timezone: tzinfo) -> datetime:
        """Return the first run time later than `after`, in `default_timezone` unless `timezone` is set."""
        timezone = ZoneInfo(self.timezone) if self.timezone else default_timezone
        return next(iter_run_times(self.schedule, after, timezone))


class CheckpointSettings(ScheduleSettings):
    """The `[checkpoints]` table."""

    folder: UserPath


class TimestampSettings(ScheduleSettings):
    """The `[timestamps]` table."""

    url: str
    # The authority's root certificate, in PEM format.
    certificate: UserPath


class PeriodicSettings(ScheduleSettings):
    """The schedule of a job that has one task per period."""

    schedule: CronExpression = "0 6 * * *"
    start: date = Field(ge=date(1970, 1, 1), le=date(2200, 1, 1))
    delay_days: DayCount = 0

    def get_first_run_time(self, period_end: datetime, delay_days: int, timezone: tzinfo) -> datetime:
        """Return the first run time that is at least `delay_days` after `period_end` in `timezone`."""
        earliest_time = period_end.astimezone(timezone) + timedelta(days=delay_days)
        return self.get_next_run_time(earliest_time - MICROSECOND, timezone)


class PsurSettings(PeriodicSettings):
    """The `[devices.ID.psur]` table."""

    every: Interval = CRON_BY_INTERVAL["year"]
    folder: UserPath


class SourceSettings(ConfigModel):
    """The base of each data source's table. `sources.base.SOURCE_TYPES` maps it to its implementation."""

    every: Interval | None = None

    def validate_location(self, home: Path, reserved_directories: set[Path]) -> None:
        """Raise `RefusedError` if the source cannot serve the workspace `home`. Open no connection.

        A source that deletes files must avoid `reserved_directories`, and add its own directory to them.
        """


class SqlSettings(SourceSettings, PeriodicSettings):
    """The `[devices.ID.sql]` table."""

    url: SecretReference
    batch: str | None = None
    labels: str | None = None
    labels_after_days: list[DayCount] = []
    # For how long after its evaluation a period is queried again for late rows. 0 disables that.
    late_rows_days: DayCount = 45
    timeout_seconds: int = Field(600, ge=1, le=86_400)

    @model_validator(mode="after")
    def _validate_queries(self) -> Self:
        if not self.batch and not self.labels:
            raise ValueError("requires a `batch` query, a `labels` query or both")
        if bool(self.batch) != bool(self.every):
            raise ValueError("`batch` and `every` must be set together")
        if bool(self.labels) != bool(self.labels_after_days):
            raise ValueError("`labels` and `labels_after_days` must be set together")
        for key, query in {"batch": self.batch, "labels": self.labels}.items():
            if query and list_parameters(query) != {"start", "end"}:
                raise ValueError(f"the `{key}` query must use the parameters :start and :end, and no others")
        return self

    def validate_location(self, home: Path, reserved_directories: set[Path]) -> None:
        """Check that `url`, resolved against `home`, is a database URL. `reserved_directories` is unused."""
        check_url(self.url.read_secret(home))


class DirectorySettings(SourceSettings):
    """The `[devices.ID.folder]` table."""

    # A URI stays a string, since `Path` would collapse its slashes.
    path: Annotated[
        Annotated[str, Field(pattern=f"^{URI_PREFIX}/")] | UserPath, Field(union_mode="left_to_right")
    ]
    batches: str = "*"
    labels: str | None = None
    quiet_seconds: float = Field(60, ge=1)

    def validate_location(self, home: Path, reserved_directories: set[Path]) -> None:
        """Check that `path`, resolved against `home`, can be listed and is not in `reserved_directories`."""
        if is_uri(self.path) and not Location(str(self.path), "path").is_bucket:
            raise RefusedError(
                "folder.path is an HTTP URL, which cannot be listed; expected a directory or a bucket"
            )
        directory = (home / self.path).resolve()
        is_internal = any(directory.is_relative_to(home / name) for name in _WORKSPACE_SUBDIRECTORIES)
        if is_internal or directory in reserved_directories:
            raise RefusedError(
                "folder.path is a workspace directory or is already in use; expected a directory "
                "dedicated to this device"
            )
        reserved_directories.add(directory)


class DeviceSettings(ConfigModel):
    """The `[devices.ID]` table."""

    folder: DirectorySettings | None = None
    sql: SqlSettings | None = None
    psur: PsurSettings | None = None
    # 0 disables the watchdog.
    batch_overdue_days: DayCount | None = None
    labels_overdue_days: DayCount = 90

    @property
    def sources(self) -> list[SourceSettings]:
        """The settings of each configured data source."""
        return [value for _, value in self if isinstance(value, SourceSettings)]

    @property
    def effective_batch_overdue_days(self) -> int:
        """`batch_overdue_days`, or the default for the interval of the device's source."""
        if self.batch_overdue_days is not None:
            return self.batch_overdue_days
        interval = next((source.every for source in self.sources if source.every), "")
        return _OVERDUE_DAYS_BY_CRON.get(interval, _DEFAULT_OVERDUE_DAYS)


class ReceiverSettings(ConfigModel):
    """The `[receivers.NAME]` table."""

    url: SecretReference
    events: list[NotificationEvent] | None = Field(None, min_length=1)
    devices: list[str] | None = Field(None, min_length=1)


class MonitoringSettings(ConfigModel):
    """The `[monitoring]` table."""

    host: str = "127.0.0.1"
    port: int = Field(ge=1, le=65535)


class Settings(ConfigModel):
    """The whole of daemon.toml."""

    devices: dict[Id, DeviceSettings] = {}
    receivers: dict[Id, ReceiverSettings] = {}
    verify: ScheduleSettings = Field(default_factory=ScheduleSettings)
    checkpoints: CheckpointSettings | None = None
    timestamps: TimestampSettings | None = None
    monitoring: MonitoringSettings | None = None


def load_timestamp_authority(home: Path) -> TimestampSettings | None:
    """Return the `[timestamps]` table of the workspace `home`. Unlike `load_settings`, read no secret."""
    path = home / SETTINGS_FILENAME
    return read_toml(path, Settings).timestamps if os.path.lexists(path) else None


def load_settings(workspace: Workspace, path: Path | None = None) -> Settings:
    """Read `path` (default: daemon.toml) and validate it against `workspace`. Open no connection."""
    if path is None and not os.path.lexists(workspace.home / SETTINGS_FILENAME):
        return Settings()
    path = expand_user_path(path or workspace.home / SETTINGS_FILENAME)
    home = workspace.home.resolve()
    settings = read_toml(path, Settings)
    registered_devices = workspace.monitoring.list_device_ids()
    routed_devices = (name for receiver in settings.receivers.values() for name in receiver.devices or ())
    for name in (*settings.devices, *routed_devices):
        if name not in registered_devices:
            suggestion = suggest_nearest(name, registered_devices)
            raise RefusedError(f"no device {name!r} is registered{suggestion}", file=path.name)
    if settings.timestamps:
        validate_url(settings.timestamps.url)
        read_certificates(home / settings.timestamps.certificate)
    outputs = [settings.checkpoints, *(device.psur for device in settings.devices.values())]
    reserved_directories = {
        home,
        *home.parents,
        *((home / output.folder).resolve() for output in outputs if output),
    }
    for name, device in settings.devices.items():
        try:
            for source in device.sources:
                source.validate_location(home, reserved_directories)
        except RefusedError as error:
            raise RefusedError(f"devices.{name}: {error.loggable}", file=path.name) from None
    return settings
