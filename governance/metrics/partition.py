"""Splitting cases into subgroups, so that no result of fewer than `min_group` patients can be derived."""

from dataclasses import dataclass

import numpy as np

from governance.metrics.dataset import Cases, Categories, Ints, Mask
from governance.metrics.results import MERGED_SUFFIX, MISSING_GROUP, OTHER_GROUP

# This many leading rows nearly always contain enough patients, which avoids a pass over a large group.
PROBE_ROW_COUNT = 4096


@dataclass(frozen=True)
class Partitioner:
    """Splits `cases` by subgroup column and merges the groups with fewer than `min_group` patients."""

    cases: Cases
    is_scored: Mask
    is_labelled: Mask
    min_group: int

    def has_too_few_patients(self, row_indices: Ints) -> bool:
        """Return whether `row_indices` is not empty and covers fewer than `min_group` patients."""
        patient = self.cases.patient
        if patient is None:
            return 0 < len(row_indices) < self.min_group
        if len(np.unique(patient[row_indices[:PROBE_ROW_COUNT]])) >= self.min_group:
            return False
        return 0 < len(np.unique(patient[row_indices])) < self.min_group

    def is_disclosive(self, row_indices: Ints) -> bool:
        """Return whether any figure of `row_indices` would be based on fewer than `min_group` patients."""
        probe = row_indices[:PROBE_ROW_COUNT]
        labelled_probe = probe[self.is_labelled[probe]]
        if len(labelled_probe) and not self.has_too_few_patients(labelled_probe):
            return False
        subsets = (
            row_indices,
            row_indices[self.is_scored[row_indices]],
            row_indices[self.is_labelled[row_indices]],
        )
        return any(map(self.has_too_few_patients, subsets))

    def split_rows(self, column: str) -> dict[str, Ints]:
        """Return the row indices of each group in `column`. Disclosive groups are merged and not named."""
        categories = self.cases.groups[column]
        names = (*categories.names, MISSING_GROUP)
        groups = _split_by_code(categories)
        small_codes = {code for code, row_indices in groups.items() if self.is_disclosive(row_indices)}
        merged_codes = self._add_complements(column, groups, small_codes) if small_codes else small_codes

        absorbing_codes = merged_codes - small_codes
        merged_name = (
            names[min(absorbing_codes)] + MERGED_SUFFIX if len(absorbing_codes) == 1 else OTHER_GROUP
        )
        indices_by_name: dict[str, list[Ints]] = {}
        for code in sorted(groups, key=merged_codes.__contains__):
            indices_by_name.setdefault(merged_name if code in merged_codes else names[code], []).append(
                groups[code]
            )
        return {
            name: row_indices[0] if len(row_indices) == 1 else np.concatenate(row_indices)
            for name, row_indices in indices_by_name.items()
        }

    def _add_complements(self, column: str, groups: dict[int, Ints], small_codes: set[int]) -> set[int]:
        """Return `small_codes` and the codes to merge with them, so that subtraction gives no small group."""
        merged_codes = set(small_codes)
        sibling_sets = self._find_sibling_sets(column, groups)
        while True:
            for sibling_codes in sibling_sets:
                merged_rows = [groups[code] for code in sibling_codes & merged_codes]
                if (
                    merged_rows
                    and sibling_codes - merged_codes
                    and self.is_disclosive(np.concatenate(merged_rows))
                ):
                    merged_codes.add(
                        min(sorted(sibling_codes - merged_codes), key=lambda code: len(groups[code]))
                    )
                    break
            else:
                return merged_codes

    def _find_sibling_sets(self, column: str, groups: dict[int, Ints]) -> list[set[int]]:
        """Return the sets of codes whose totals are reported: coarser groups, and all cases."""
        codes = self.cases.groups[column].codes
        sibling_sets: list[set[int]] = []
        for other_column, other_categories in self.cases.groups.items():
            parents = np.zeros(len(self.cases.groups[column].names) + 1, dtype=other_categories.codes.dtype)
            parents[codes] = other_categories.codes
            if other_column != column and np.array_equal(parents[codes], other_categories.codes):
                by_parent: dict[int, set[int]] = {}
                for code in groups:
                    by_parent.setdefault(int(parents[code]), set()).add(code)
                sibling_sets += by_parent.values()
        return [*sibling_sets, set(groups)]


def _split_by_code(categories: Categories) -> dict[int, Ints]:
    """Return the row indices of each code that occurs, with the missing code, -1, last."""
    group_count = len(categories.names) + 1
    # Narrow codes sort in linear time.
    codes = categories.codes.astype(np.min_scalar_type(group_count))
    codes += 1
    order = codes.argsort(kind="stable")
    starts = codes.take(order).searchsorted(np.arange(1, group_count, dtype=codes.dtype))
    missing_rows, *named_rows = np.split(order, starts)
    return {
        code: row_indices
        for code, row_indices in (*enumerate(named_rows), (-1, missing_rows))
        if len(row_indices)
    }
