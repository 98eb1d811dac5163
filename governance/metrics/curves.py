"""Chart data for a binary model, downsampled and rounded to limit the size of an entry."""

import numpy as np

from governance.metrics.dataset import Floats
from governance.metrics.intervals import compute_wilson_interval
from governance.metrics.ranking import Ranking
from governance.metrics.summary import CalibrationCurve, DecisionCurve, RocCurve


def compute_roc_curve(ranking: Ranking, threshold: float) -> RocCurve | None:
    """Return points of the ROC curve of `ranking`, including `threshold`; None if a class is empty."""
    scores_by_class = ranking.positive_scores, ranking.negative_scores
    if not all(map(len, scores_by_class)):
        return None
    thresholds = {threshold, np.inf}.union(
        *(scores[np.linspace(0, len(scores) - 1, 31).astype(int)] for scores in scores_by_class)
    )
    tp, fp = ranking.count_flagged(np.array(sorted(thresholds, reverse=True)))
    return RocCurve(
        fpr=_round_values(fp / len(scores_by_class[1])), tpr=_round_values(tp / len(scores_by_class[0]))
    )


def compute_calibration_curve(ranking: Ranking, min_group: int) -> CalibrationCurve | None:
    """Return up to ten bins of `ranking` with at least `min_group` cases each, or None."""
    scores_by_class = ranking.positive_scores, ranking.negative_scores
    case_count = sum(map(len, scores_by_class))
    if case_count < min_group:
        return None
    sampled_scores = np.sort(
        np.concatenate([scores[:: 1 + case_count // 20_000] for scores in scores_by_class])
    )
    lower_edges = [-np.inf]
    remaining_count = case_count
    for decile in sampled_scores[len(sampled_scores) * np.arange(1, 10) // 10]:
        count_above = int(sum(ranking.count_flagged(decile)))
        if min(count_above, remaining_count - count_above) >= max(min_group, 1):
            lower_edges.append(decile)
            remaining_count = count_above
    positive_bins, negative_bins = (
        np.split(scores, scores.searchsorted(lower_edges[1:])) for scores in scores_by_class
    )
    positive_counts = np.array([len(scores) for scores in positive_bins])
    case_counts = positive_counts + [len(scores) for scores in negative_bins]
    score_sums = np.add(
        [scores.sum() for scores in positive_bins], [scores.sum() for scores in negative_bins]
    )
    observed = positive_counts / case_counts
    low, high = compute_wilson_interval(observed, case_counts)
    return CalibrationCurve(
        predicted=_round_values(score_sums / case_counts),
        observed=_round_values(observed),
        low=_round_values(low),
        high=_round_values(high),
        cases=case_counts.tolist(),
    )


def compute_decision_curve(ranking: Ranking, threshold: float) -> DecisionCurve:
    """Return the net benefit of `ranking` over a range of thresholds that includes `threshold`."""
    positive_count = len(ranking.positive_scores)
    negative_count = len(ranking.negative_scores)
    case_count = positive_count + negative_count
    # Thresholds far above both the prevalence and `threshold` are of no practical interest.
    thresholds = np.linspace(0, min(0.96, max(4 * max(threshold, positive_count / case_count), 0.024)), 25)
    thresholds = thresholds.round(4)
    tp, fp = ranking.count_flagged(thresholds)
    odds = thresholds / (1 - thresholds)
    return DecisionCurve(
        thresholds=thresholds.tolist(),
        model=_round_values((tp - fp * odds) / case_count),
        flag_all=_round_values((positive_count - negative_count * odds) / case_count),
    )


def _round_values(values: Floats) -> list[float]:
    rounded: list[float] = (values.round(4) + 0.0).tolist()
    return rounded
