"""The dossier: the manufacturer's own statements. An omitted key is missing, not zero."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, time, tzinfo
from itertools import pairwise
from typing import Self

from pydantic import Field, model_validator

from governance.base_models import ConfigModel
from governance.history.dossier_sections import (
    Device,
    Incident,
    Key,
    Manufacturer,
    Pccp,
    Psur,
    Regional,
    Text,
)
from governance.periods import Period, parse_period


class Dossier(ConfigModel):
    """A validated dossier file."""

    device: Device
    manufacturer: Manufacturer = Field(default_factory=Manufacturer)
    hazards: dict[Key, Text] = {}
    psur: list[Psur] = []
    pccp: Pccp = Field(default_factory=Pccp)

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        periods = sorted((parse_period(psur.period) for psur in self.psur), key=lambda period: period.start)
        for period, next_period in pairwise(periods):
            if next_period.start < period.end:
                raise ValueError(f"the PSUR periods {period.label} and {next_period.label} overlap")
        for psur in self.psur:
            items: list[Regional | Incident] = [*psur.sales, *psur.complaints, *psur.incidents]
            for name in {item.basic_udi_di for item in items} - {*self.device.basic_udi_di}:
                raise ValueError(f"psur[{psur.period}] names {name}, which is not in device.basic_udi_di")
        return self

    def get_psur(self, period: Period) -> Psur:
        """Return the statements on `period`, which are empty if the dossier has none."""
        return next((psur for psur in self.psur if psur.period == period.label), Psur(period=period.label))

    def list_preceding_periods(self, period: Period, timezone: tzinfo = UTC) -> list[Period]:
        """Return the periods to compare with `period`, the latest first, in `timezone`.

        There are up to three, or one for class I and IIa, and none starts before certification.
        """
        declared_periods = (parse_period(psur.period, timezone) for psur in self.psur)
        periods_by_end = {declared.end: declared for declared in declared_periods}
        certified_at = datetime.combine(self.device.certified or date(1900, 1, 1), time(), timezone)
        periods = [period]
        month_count = count_months(period, timezone)
        max_count = 1 if self.device.risk_class in ("I", "IIa") else 3
        while len(periods) <= max_count and periods[-1].start > certified_at:
            end = periods[-1].start.astimezone(timezone)
            year, month = divmod(end.year * 12 + end.month - 1 - month_count, 12)
            is_monthly = month_count and end.day <= 28
            start = end.replace(year, month + 1) if is_monthly else end - (period.end - period.start)
            periods.append(
                periods_by_end.get(periods[-1].start)
                or Period.from_bounds(max(start, certified_at), end, timezone)
            )
        return periods[1:]

    def list_missing_keys(self, period: str | None = None) -> list[str]:
        """Return the keys that the PCCP report and the PSUR of `period` (default: the latest) lack."""
        period = period or max((section.period for section in self.psur), default=None)
        psur_keys = self.iter_missing_psur_keys(parse_period(period) if period else None)
        return list(dict.fromkeys([*psur_keys, *self.iter_missing_pccp_keys()]))

    def iter_missing_psur_keys(self, period: Period | None, timezone: tzinfo = UTC) -> Iterator[str]:
        """Yield the keys that the PSUR of `period`, in `timezone`, lacks."""
        yield from self.manufacturer.iter_empty_keys("manufacturer")
        yield from self.device.iter_empty_keys("device")
        if period is None:
            yield "psur"
            return
        for compared_period in (period, *self.list_preceding_periods(period, timezone)):
            psur = self.get_psur(compared_period)
            key_path = f"psur[{compared_period.label}]"
            if psur not in self.psur:
                yield key_path
                continue
            if compared_period is period:
                yield from psur.iter_empty_keys(key_path)
            else:
                list_names = ("sales", "incidents", "complaints")
                yield from (f"{key_path}.{name}" for name in list_names if not psur.knows(name))
            ids_without_sales = set(self.device.basic_udi_di) - {sales.basic_udi_di for sales in psur.sales}
            yield from (f"{key_path}.sales[{name}]" for name in sorted(ids_without_sales) if psur.sales)

    def iter_missing_pccp_keys(self) -> Iterator[str]:
        """Yield the keys that the PCCP report lacks."""
        yield from self.select_empty_keys("manufacturer.name", "device.trade_name", "device.intended_purpose")
        yield from self.select_empty_keys("device.reference_standard")
        yield from self.pccp.iter_empty_keys("pccp")

    def select_empty_keys(self, *keys: str) -> Iterator[str]:
        """Yield those of `keys`, each `table.name`, that are empty."""
        for key in keys:
            table, name = key.split(".")
            if not getattr(getattr(self, table), name):
                yield key


def count_months(period: Period, timezone: tzinfo) -> int:
    """Return the length of `period` in calendar months in `timezone`, or 0 if that is not an integer."""
    start = period.start.astimezone(timezone)
    end = period.end.astimezone(timezone)
    is_exact = (start.day, start.time()) == (end.day, end.time())
    return is_exact * ((end.year - start.year) * 12 + end.month - start.month)
