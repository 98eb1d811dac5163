"""The request and response models of the HTTP API. Docstrings and descriptions appear in its schema."""

from typing import Annotated, Any

from fastapi import UploadFile
from pydantic import BeforeValidator, Field, model_validator

from governance.base_models import StoredModel
from governance.history.entries import Iteration
from governance.web.uploads import RequestModel


def _require_file(value: object) -> object:
    if isinstance(value, str):
        raise ValueError("send the file's content, not its name (with curl, put @ before the name)")
    return value


FileField = Annotated[UploadFile, BeforeValidator(_require_file)]


class Submission(RequestModel):
    """A candidate, a batch or both."""

    candidate: FileField | None = Field(None, description="A new version's scores on the golden set.")
    version: str | None = Field(None, description="The candidate's name.")
    threshold: float | None = Field(None, description="The score at which a case is flagged.")
    training: FileField | None = Field(None, description="The ids of the candidate's training cases.")
    batch: FileField | None = Field(None, description="Field cases, scored by the deployed version.")
    period: str | None = Field(None, description="The batch's first and last day, as START/END.")
    scored_by: str | None = Field(None, description="The version that scored the batch.")
    figures: FileField | None = Field(None, description="Metric values computed externally, as a JSON file.")
    correction: bool = Field(False, description="Replace the batches that this one overlaps.")
    retest: str | None = Field(None, description="A reason to re-evaluate a repeated submission.")


class LabelsRequest(RequestModel):
    """Late labels for earlier batches."""

    labels: FileField = Field(description="Ids and labels.")
    iteration: int | None = Field(None, description="Only for this iteration's batch.")


class DeploymentRequest(RequestModel):
    """The deployment of a released version."""

    version: str = Field(description="A released version.")
    at: str | None = Field(None, description="The deployment time, if not now.")


class EntryFilters(RequestModel):
    """Conditions on audit entries. An empty string is no condition."""

    device: str | None = Field(None, description="Of this device.")
    kind: str | None = Field(None, description="Of this kind, such as iteration.")
    decision: str | None = Field(None, description="With this decision, such as reject.")
    alarm: str | None = Field(None, description="With this alarm status: alarm, clear or undetermined.")
    rule: str | None = Field(None, description="In which this rule fired.")
    version: str | None = Field(None, description="About this version, or a batch that it scored.")
    actor: str | None = Field(None, description="By this account or system user.")
    iteration: int | None = Field(None, description="About this iteration.")
    since: str | None = Field(None, description="From this date or time; UTC by default.")
    until: str | None = Field(None, description="Before this time, or through this date.")
    after: int | None = Field(None, description="After this entry: the next page.")
    before: int | None = Field(None, description="Before this entry: the next page, newest first.")

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_values(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in parameters.items() if value != ""}


class EntryQuery(EntryFilters):
    """Conditions on audit entries, with a page size and an order."""

    limit: int = Field(50, ge=1, le=200, description="At most this many entries.")
    newest_first: bool = Field(False, description="Start from the latest entry.")


class GateResponse(StoredModel):
    """The deployment gate's result for one version."""

    allowed: bool = Field(description="Whether this version may be deployed now.")
    device: str
    version: str
    answer: str = Field(description="released, held or barred.")
    why: str


class IterationResponse(Iteration):
    """The audit entry, with `repeated` and `gate`, which apply to this request only."""

    repeated: bool = Field(False, description="The entry already existed, and nothing new was recorded.")
    gate: GateResponse | None = Field(None, description="For a candidate: the current gate result.")
