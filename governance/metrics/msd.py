"""MSDscore: the class separation at both ends of the score range."""

import numpy as np
from numpy.typing import ArrayLike

from governance.metrics.ranking import Ranking
from governance.metrics.summary import Msda
from governance.metrics.validation import validate_labelled_scores, validate_numbers

BIN_COUNT = 10


def msd_score(labels: ArrayLike, scores: ArrayLike, threshold: float) -> float | None:
    """Return the MSDscore of 0/1 `labels` and their `scores` at `threshold`; None if all scores are equal."""
    is_positive, score = validate_labelled_scores(labels, scores)
    bins = compute_msda(Ranking(score, is_positive), float(validate_numbers(threshold, "threshold", 0)))
    return None if bins is None else bins.score


def compute_msda(ranking: Ranking, threshold: float) -> Msda | None:
    """Return the MSDA bins of `ranking` at `threshold`, or None if all scores are equal."""
    extremes = [
        float(scores[index])
        for scores in (ranking.positive_scores, ranking.negative_scores)
        if len(scores)
        for index in (0, -1)
    ]
    if not extremes or min(extremes) == max(extremes):
        return None
    min_score = min(extremes)
    max_score = max(extremes)
    bin_width = max_score / BIN_COUNT - min_score / BIN_COUNT
    edges = np.array(
        [min_score, *(2 * (min_score / 2 + bin_width / 2 * step) for step in range(1, BIN_COUNT)), max_score]
    )
    # A score of 0.3 belongs to the bin that starts at 0.3, despite the rounding of 3 × 0.1.
    lower_edges = np.concatenate(([min_score], edges[1:-1] - bin_width * 1e-11, [np.inf]))
    positives, negatives = (-np.diff(count) for count in ranking.count_flagged(lower_edges))
    tp, fp = (-np.diff(count) for count in ranking.count_flagged(np.maximum(lower_edges, threshold)))
    fn = positives - tp
    tn = negatives - fp
    bin_sizes = positives + negatives

    cutoff = (
        int(lower_edges.searchsorted(threshold, "right")) - 1 if min_score <= threshold <= max_score else None
    )
    non_cutoff_mask = np.arange(BIN_COUNT) != cutoff
    error_free_mask = non_cutoff_mask & (fp + fn == 0)
    periphery_mask = (
        np.minimum.accumulate(error_free_mask) | np.minimum.accumulate(error_free_mask[::-1])[::-1]
    )
    periphery_count = int(bin_sizes[periphery_mask].sum())
    denominators = np.maximum(bin_sizes, 1)
    score = (
        5 * tn[0] / denominators[0]
        + 5 * tp[-1] / denominators[-1]
        + 10 * periphery_count
        - ((fp + fn) / denominators)[non_cutoff_mask].sum()
    )
    return Msda(
        edges=[float(f"{edge:.6g}") for edge in edges],
        tp=tp.tolist(),
        fp=fp.tolist(),
        fn=fn.tolist(),
        tn=tn.tolist(),
        cutoff=cutoff,
        clean=periphery_count,
        clean_share=periphery_count / int(bin_sizes.sum()),
        score=float(score),
    )
