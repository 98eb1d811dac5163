"""The tables of a dossier.

Report templates call `Psur.knows` and `Pccp.record_of`, so those names are public.
"""

from collections.abc import Iterator
from datetime import date, timedelta
from itertools import pairwise
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, StringConstraints, field_validator, model_validator

from governance.base_models import ConfigModel
from governance.errors import RefusedError
from governance.periods import parse_period
from governance.policy.schema import Id

Text = Annotated[str, StringConstraints(strip_whitespace=True, max_length=20_000)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, max_length=300)]
Key = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
Count = Annotated[int, Field(ge=0, le=10**12, strict=True)]
Events = Literal["incidents", "field_actions", "other_capas", "complaints"]
# Days from awareness to the report, by MDR Article 87(3) to (5).
REPORTING_DAYS = {"public-health threat": 2, "death": 10, "unanticipated deterioration": 10, "other": 15}


class Section(ConfigModel):
    """The base class of the dossier's tables."""

    # The keys that may be omitted without making a report a draft.
    optional: ClassVar[tuple[str, ...]] = ()

    def iter_empty_keys(self, key_path: str) -> Iterator[str]:
        """Yield the path of each required key that is empty. `key_path` is the path of this table."""
        if not self.model_fields_set:
            yield key_path
            return
        for name, value in self:
            if isinstance(value, Section):
                yield from value.iter_empty_keys(f"{key_path}.{name}")
            elif value in ("", None, []) and not self.is_optional(name):
                yield f"{key_path}.{name}"
            elif isinstance(value, list):
                for number, item in enumerate(value, 1):
                    if isinstance(item, Section):
                        yield from item.iter_empty_keys(f"{key_path}.{name}[{getattr(item, 'id', number)}]")

    def is_optional(self, name: str) -> bool:
        """Return whether the key `name` may be empty."""
        return name in self.optional


class Manufacturer(Section):
    """The `[manufacturer]` table."""

    name: Name = ""
    address: Name = ""
    registration: Name = ""
    notified_body: Name = ""
    notified_body_number: Name = ""


class Device(Section):
    """The `[device]` table."""

    id: Id
    trade_name: Name = ""
    risk_class: Literal["I", "IIa", "IIb", "III"] | None = None
    basic_udi_di: list[Key] = []
    emdn: Name = ""
    certified: date | None = None
    first_available: date | None = None
    market_status: Text = ""
    intended_purpose: Text = ""
    indications: Text = ""
    contraindications: Text = ""
    population: Text = ""
    grouping: Text = ""
    reference_standard: Text = ""
    # The unit of sales, which is the same in every period.
    sales_measure: Name = ""


class Regional(Section):
    """A count for one Basic UDI-DI, by region."""

    basic_udi_di: Key
    # EEA, Türkiye and Northern Ireland, which `worldwide` includes.
    eea: Count
    worldwide: Count

    @model_validator(mode="after")
    def _validate_counts(self) -> Self:
        if self.eea > self.worldwide:
            raise ValueError(
                f"`worldwide` ({self.worldwide}) includes `eea` ({self.eea}); expected `worldwide` >= `eea`"
            )
        return self


class Complaints(Regional):
    """The count of complaints about one subject."""

    subject: Key


class Incident(Section):
    """A serious incident."""

    optional = ("capa",)
    id: Key
    basic_udi_di: Key
    eea: bool
    aware: date
    reported: date | None = None
    severity: Literal["public-health threat", "death", "unanticipated deterioration", "other"]
    description: Text = ""
    # IMDRF codes with their terms, from annexes A, C, F and D.
    problem: Name = ""
    finding: Name = ""
    impact: Name = ""
    conclusion: Name = ""
    capa: Name = ""

    @property
    def due(self) -> date:
        """The deadline for reporting the incident."""
        return self.aware + timedelta(REPORTING_DAYS[self.severity])


class Action(Section):
    """The keys that field actions and other CAPAs share."""

    id: Key
    type: Name = ""
    started: date | None = None
    scope: Text = ""
    status: Name = ""
    description: Text = ""


class FieldAction(Action):
    """A field safety corrective action."""

    regions: Name = ""


class OtherCapa(Action):
    """A CAPA that is managed outside the log."""

    cause: Text = ""
    effectiveness: Text = ""


class Psur(Section):
    """The manufacturer's statements on one period. Only that period's report includes them."""

    period: str
    reference: Name = ""
    version: Name = ""
    previous_actions: Text = ""
    period_change: Text = ""
    changes: Text = ""
    sales: list[Regional] = []
    exposure: Text = ""
    none_occurred: list[Events] = []
    incidents: list[Incident] = []
    trends: Text = ""
    field_actions: list[FieldAction] = []
    other_capas: list[OtherCapa] = []
    complaints: list[Complaints] = []
    literature: Text = ""
    registries: Text = ""
    similar_devices: Text = ""
    specific_pmcf: Text = ""
    data_validity: Text = ""
    emerging_risks: Text = ""
    benefit_risk: Text = ""
    actions: Text = ""

    @field_validator("period")
    @classmethod
    def _normalize_period(cls, period: str) -> str:
        try:
            return parse_period(period).label
        except RefusedError as error:
            raise ValueError(error.cause) from None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        for name in self.none_occurred:
            if getattr(self, name):
                raise ValueError(
                    f"`{name}` has {len(getattr(self, name))} entries, but is listed in `none_occurred`; "
                    "expected no entries"
                )
        period = parse_period(self.period)
        for incident in self.incidents:
            if not period.start.date() <= incident.aware < (period.end + timedelta(hours=23)).date():
                raise ValueError(
                    f"incident {incident.id} has `aware` = {incident.aware}, which is outside the `period` "
                    f"{self.period}"
                )
        return self

    def is_optional(self, name: str) -> bool:
        """Return whether the key `name` may be empty, which a list in `none_occurred` may."""
        return name == "none_occurred" or name in self.none_occurred

    def knows(self, name: str) -> bool:
        """Return whether the list `name` has items or is attested to be empty, so that it can be counted."""
        return bool(getattr(self, name)) or name in self.none_occurred


class Protocol(Section):
    """The four components of a modification protocol."""

    data_management: Text = ""
    retraining: Text = ""
    performance_evaluation: Text = ""
    update_procedures: Text = ""


class Modification(Section):
    """A modification that the PCCP plans."""

    id: Key
    title: Name = ""
    description: Text = ""
    rationale: Text = ""
    implementation: Literal["automatic", "manual"] | None = None
    reach: Literal["global", "local"] | None = None
    frequency: Name = ""
    impact: Text = ""
    trace: Protocol = Field(default_factory=Protocol)


class Determination(Section):
    """The assignment of `versions` to a planned modification, with deviations and release notes."""

    optional = ("release",)
    versions: list[Key] = Field(min_length=1)
    modification: Key
    deviations: Text = ""
    release: Text = ""


class Pccp(Section):
    """The `[pccp]` table: the predetermined change control plan."""

    optional = ("records",)
    title: Name = ""
    version: Name = ""
    authorisation: Text = ""
    intended_use: Text = ""
    modifications: list[Modification] = []
    protocol: Protocol = Field(default_factory=Protocol)
    failure_rule: Text = ""
    benefits_and_harms: Text = ""
    bias: Text = ""
    verification: Text = ""
    interactions: Text = ""
    cumulative_impact: Text = ""
    eu_changes: Text = ""
    eu_assessment: Text = ""
    records: list[Determination] = []

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        planned_ids = [modification.id for modification in self.modifications]
        for names in (planned_ids, [version for record in self.records for version in record.versions]):
            for name, next_name in pairwise(sorted(names)):
                if name == next_name:
                    raise ValueError(f"{name} is duplicated; expected unique modification ids and versions")
        for record in self.records:
            if record.modification not in planned_ids:
                raise ValueError(
                    f"a record has `modification` = {record.modification!r}, which is not a planned "
                    f"modification; expected an id in `modifications`: {planned_ids}"
                )
        return self

    def record_of(self, version: str | None) -> Determination | None:
        """Return the record that lists `version`, or None."""
        return next((record for record in self.records if version in record.versions), None)
