"""The scores of each class, sorted once, and the statistics that depend only on their order."""

import math
from functools import cached_property

import numpy as np

from governance.metrics.dataset import Floats, Ints, Mask
from governance.metrics.delta_method import Total
from governance.metrics.results import UndefinedError


def sort_rows(score: Floats, row_indices: Ints) -> tuple[Floats, Ints]:
    """Return the values of `score` at `row_indices` in ascending order, and the row indices in that order.

    Sorting values is several times as fast as `argsort`, so each row index is packed into the low bits of
    its score. Adjacent scores that differ only in those bits are re-sorted afterwards.
    """
    index_mask = (1 << len(score).bit_length()) - 1
    keys = score.take(row_indices).view(np.int64)
    keys &= ~index_mask
    keys |= row_indices
    keys.view(np.float64).sort()
    keys &= index_mask
    sorted_scores = score.take(keys)
    inverted_bits = sorted_scores[1:][sorted_scores[1:] < sorted_scores[:-1]].view(np.int64)
    if len(inverted_bits):
        run_bounds = np.sort(
            np.array([inverted_bits & ~index_mask, inverted_bits | index_mask]).view(np.float64), axis=0
        )
        unsorted_mask = np.zeros(len(row_indices), dtype=bool)
        starts = sorted_scores.searchsorted(run_bounds[0])
        stops = sorted_scores.searchsorted(run_bounds[1], "right")
        for start, stop in set(zip(starts.tolist(), stops.tolist(), strict=True)):
            unsorted_mask[start:stop] = True
        unsorted_indices = np.flatnonzero(unsorted_mask)
        sorted_indices = unsorted_indices[sorted_scores[unsorted_indices].argsort(kind="stable")]
        sorted_scores[unsorted_indices] = sorted_scores[sorted_indices]
        keys[unsorted_indices] = keys[sorted_indices]
    return sorted_scores, keys


class Ranking:
    """The sorted `score` values of the positive and of the negative cases.

    `keep_row_order` is slower, but returns influences in row order, as combining totals requires.
    """

    def __init__(self, score: Floats, is_positive: Mask, keep_row_order: bool = False) -> None:
        self._row_indices: tuple[Ints, Ints] | None = None
        if keep_row_order:
            self.positive_scores, positive_rows = sort_rows(score, np.flatnonzero(is_positive))
            self.negative_scores, negative_rows = sort_rows(score, np.flatnonzero(~is_positive))
            self._row_indices = positive_rows, negative_rows
        else:
            self.positive_scores = score.compress(is_positive)
            self.negative_scores = score.compress(~is_positive)
            self.positive_scores.sort()
            self.negative_scores.sort()

    def count_flagged(self, thresholds: Floats) -> tuple[Ints, Ints]:
        """Return the counts of true and of false positives at each of `thresholds`."""
        return (
            len(self.positive_scores) - self.positive_scores.searchsorted(thresholds),
            len(self.negative_scores) - self.negative_scores.searchsorted(thresholds),
        )

    def compute_roc_auc(self) -> Total:
        """Return the ROC-AUC, with scaled placement values whose squares sum to DeLong's variance."""
        positive_count = len(self.positive_scores)
        negative_count = len(self.negative_scores)
        if not positive_count or not negative_count:
            raise UndefinedError
        scores, level_sizes, negatives_below = self.positive_levels
        negatives_not_above = negatives_below.copy()
        is_tied = self.negative_scores.take(negatives_below, mode="clip") == scores
        negatives_not_above[is_tied] = self.negative_scores.searchsorted(scores[is_tied], "right")
        twice_negatives_below = negatives_below + negatives_not_above
        placements = twice_negatives_below / (2 * negative_count)
        auc = float((twice_negatives_below * level_sizes).sum() / (2 * negative_count * positive_count))
        # The proportion of positives below a negative. Ties count half, so each level has two steps.
        proportion_below = np.repeat(level_sizes, 2).cumsum() / (2 * positive_count)
        positive_scale = math.sqrt(positive_count * max(positive_count - 1, 1))
        negative_scale = math.sqrt(negative_count * max(negative_count - 1, 1))
        return self.create_total(
            auc,
            (placements - auc) / positive_scale,
            (1 - auc - np.append(0, proportion_below)) / negative_scale,
            np.column_stack((negatives_below, negatives_not_above)).ravel(),
        )

    def compute_average_precision(self) -> Total:
        """Return the average precision with each case's influence."""
        positive_count = len(self.positive_scores)
        if not positive_count:
            raise UndefinedError
        _, level_sizes, negatives_below = self.positive_levels
        tp = level_sizes[::-1].cumsum()[::-1]
        fp = len(self.negative_scores) - negatives_below
        precision = tp / (tp + fp)
        value = float((precision * level_sizes).sum() / positive_count)
        # A case also changes the precision at every level up to its own score.
        weight = level_sizes / (positive_count * (tp + fp) ** 2.0)
        gain = (weight * fp).cumsum()
        loss = (weight * tp).cumsum()
        return self.create_total(
            value, (precision - value) / positive_count + gain, np.append(0, -loss), negatives_below
        )

    @cached_property
    def positive_levels(self) -> tuple[Floats, Ints, Ints]:
        """The distinct positive scores, their positive case counts, and the negative counts below them."""
        is_level_start = np.ones(len(self.positive_scores), dtype=bool)
        is_level_start[1:] = self.positive_scores[1:] != self.positive_scores[:-1]
        starts = np.flatnonzero(is_level_start)
        scores = self.positive_scores[starts]
        return (
            scores,
            _compute_segment_lengths(starts[1:], len(is_level_start))[: len(starts)],
            self.negative_scores.searchsorted(scores),
        )

    def create_total(
        self, value: float, level_influences: Floats, step_influences: Floats, step_indices: Ints
    ) -> Total:
        """Return the total `value` with its influences expanded to one per case.

        `level_influences` has one item for each of `positive_levels`. `step_influences` has one for each
        segment of `negative_scores` split at `step_indices`.
        """
        class_influences = (
            level_influences.repeat(self.positive_levels[1]),
            step_influences.repeat(_compute_segment_lengths(step_indices, len(self.negative_scores))),
        )
        if self._row_indices is None:
            return Total(value, np.concatenate(class_influences))
        influences = np.empty(len(self.positive_scores) + len(self.negative_scores))
        influences[self._row_indices[0]], influences[self._row_indices[1]] = class_influences
        return Total(value, influences)


def _compute_segment_lengths(split_indices: Ints, total_length: int) -> Ints:
    edges: Ints = np.concatenate(([0], split_indices, [total_length]))
    return edges[1:] - edges[:-1]
