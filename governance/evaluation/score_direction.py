"""The check that a version's scores run in the direction that the policy states."""

from governance.errors import RefusedError
from governance.evidence.store import File, StagedFile
from governance.metrics.performance import Performance


def check_score_direction(performance: Performance, file: File) -> None:
    """Refuse the submitted `file` if the ROC-AUC interval of its `performance` is entirely below 0.5.

    Stored scores are not checked, so that earlier entries still replay.
    """
    settings = performance.settings
    if not settings.task_spec.requires_threshold or not isinstance(file, StagedFile):
        return
    upper_bound = performance.figures["roc_auc"].high
    if upper_bound is not None and upper_bound < 0.5:
        opposite = "lower" if settings.score_direction == "higher" else "higher"
        cause = (
            f"positive cases have {opposite} scores than negative ones (ROC-AUC is clearly below 0.5); "
            f'if {opposite} scores mean positive, set `score_direction = "{opposite}"` under [device]; '
            "otherwise check `positive`, and that the scores are for the positive class"
        )
        raise RefusedError(cause, file=file.name)
