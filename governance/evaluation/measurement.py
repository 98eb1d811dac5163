"""Metric computation from files. Results are memoised, so that reassessing under the write lock is fast."""

import math
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np

from governance.errors import RefusedError
from governance.evaluation.drift import compare_scores, compute_input_drift
from governance.evaluation.score_direction import check_score_direction
from governance.evidence.store import ErasedError, Evidence, EvidenceStore, File
from governance.history.entries import Version
from governance.history.repository import DeviceHistory
from governance.ingest.batch import Batch, read_batch, read_training_cases
from governance.ingest.golden_set import Golden, load_golden
from governance.ingest.metadata import ParseMetadata
from governance.metrics.dataset import LARGE_ROW_COUNT, Cases, Floats, Ints
from governance.metrics.performance import Performance
from governance.metrics.results import Figures
from governance.metrics.settings import Settings
from governance.metrics.summary import FeatureDrift
from governance.policy.schema import Policy


@dataclass(frozen=True)
class ScoredCandidate:
    """The results of a file of scores on the golden set."""

    performance: Performance
    reading: ParseMetadata
    scores_sha256: str
    fingerprint: str


class Measurer:
    """Computes and memoises figures from the files in `store`, and reports each step to `progress`.

    To replay an entry, pass its recorded `erased_hashes`. Any other erased file is then an error.
    """

    def __init__(
        self,
        store: EvidenceStore,
        progress: Callable[[str], None] = lambda step: None,
        *,
        erased_hashes: Collection[str] | None = None,
    ) -> None:
        self.store = store
        self.progress = progress
        self.erased_hashes = set(erased_hashes or ())
        self._is_replay = erased_hashes is not None
        self._cache: dict[object, Future[Any]] = {}

    def load_golden_set(self, history: DeviceHistory, policy: Policy | None = None) -> Golden:
        """Return the golden set of `history`, parsed by `policy` (default: the active policy)."""
        golden_set = history.registration.golden
        policy = policy or history.policy
        if golden_set is None:
            raise RefusedError(
                f"device {history.device} has no golden set, so it accepts --figures only; "
                "register its policy with --golden to submit scores"
            )
        key = "golden", golden_set.file, id(policy)
        return self._memoize(key, load_golden, self.store, golden_set.file, policy)

    def measure_candidate(
        self, golden: Golden, policy: Policy, file: File, threshold: float | None
    ) -> ScoredCandidate:
        """Measure the scores in `file` on `golden` at `threshold`, under `policy`."""

        def measure_scores() -> ScoredCandidate:
            self.progress("Measuring the candidate")
            scores, metadata = golden.load_scores(file)
            scores_sha256 = sha256(np.ascontiguousarray(scores).data).hexdigest()
            fingerprint = compute_fingerprint(scores_sha256, scores, threshold, policy.settings)
            performance = _measure_on_golden(golden, policy, scores, threshold)
            check_score_direction(performance, file)
            return ScoredCandidate(performance, metadata, scores_sha256, fingerprint)

        return self._memoize(("candidate", golden, file, threshold), measure_scores)

    def measure_version(self, history: DeviceHistory, version: Version) -> Performance | None:
        """Measure `version` under the policy of `history`; None if it has no scores on this golden set."""
        golden_set = history.registration.golden
        if not (version.scores and golden_set and version.golden == golden_set.file.sha256):
            return None
        golden = self.load_golden_set(history)

        def measure_scores(file: Evidence) -> Performance:
            scores, _ = self.load_golden_set(history, history.get_policy(version.policy)).load_scores(file)
            return _measure_on_golden(golden, history.policy, scores, version.threshold)

        key = "version", golden, version.name
        return self._memoize(key, self.load_unless_erased, version.scores, measure_scores)

    def load_shared_scores(self, history: DeviceHistory, version: Version) -> tuple[Ints, Floats] | None:
        """Return the indices of the golden cases of `history` that `version` has scored, and those scores."""
        golden = self.load_golden_set(history)
        policy = history.get_policy(version.policy)
        if version.scores is None:
            return None
        return self.load_unless_erased(
            version.scores, lambda file: golden.read_shared_scores(self.store.open(file), policy)
        )

    def load_unless_erased[T](self, file: Evidence, loader: Callable[[Evidence], T]) -> T | None:
        """Return `loader(file)`. If `file` was erased, add it to `erased_hashes` and return None."""
        try:
            return None if file.sha256 in self.erased_hashes else loader(file)
        except ErasedError:
            if self._is_replay:
                raise
            self.erased_hashes.add(file.sha256)
            return None

    def count_training_overlap(self, golden: Golden, file: File) -> tuple[int, int]:
        """Return the count of training cases in `file`, and the count of those that are in `golden`."""
        training = self._memoize(("training", golden, file), lambda: read_training_cases(file, golden.policy))
        if not self._is_replay:
            golden.check_training_ids(training.ids, training.patients, file.name)
        return len(training.ids), golden.count_overlap(training.ids, training.patients)

    def load_batch(self, golden: Golden, file: File) -> Batch:
        """Return the batch in `file`, parsed by the policy of `golden`."""

        def parse_batch() -> Batch:
            self.progress("Reading the batch")
            return read_batch(file, golden.policy, golden)

        return self._memoize(("batch", golden, file), parse_batch)

    def measure_batch(self, policy: Policy, batch: Batch, threshold: float | None) -> Performance:
        """Measure `batch` at `threshold`, under `policy`."""
        self.progress("Measuring the batch")
        return self._memoize(
            ("field", batch, threshold), lambda: Performance(batch.cases, threshold, policy.settings)
        )

    def measure_input_drift(
        self, golden: Golden, policy: Policy, batch: Batch
    ) -> tuple[Figures, list[FeatureDrift]]:
        """Return the input drift of `batch` from `golden` under `policy`, as figures and by feature."""
        self.progress("Testing the inputs for drift")
        return self._memoize(
            ("drift", batch),
            lambda: compute_input_drift(
                golden, policy, batch.row_count, batch.cases.patient, batch.map_features
            ),
        )

    def compare_scores_with_golden(
        self, batch: Batch, golden_performance: Performance | None
    ) -> tuple[Figures, FeatureDrift | None]:
        """Return the score drift and label-free estimates of `batch`, given `golden_performance`."""
        if golden_performance is None:
            return {}, None
        key = "scores", batch, golden_performance
        return self._memoize(key, lambda: compare_scores(batch.cases, golden_performance))

    @contextmanager
    def prefetch_input_drift(self, history: DeviceHistory, file: File | None) -> Iterator[None]:
        """Measure the input drift of `file` from the golden set of `history` in a background thread."""

        def measure_drift(golden: Golden, file: File) -> None:
            if golden.row_count > LARGE_ROW_COUNT:
                return
            batch = self.load_batch(golden, file)
            if batch.row_count <= LARGE_ROW_COUNT:
                self.measure_input_drift(golden, history.policy, batch)

        # NumPy releases the GIL, so the two threads run in parallel.
        with ThreadPoolExecutor(1, "drift") as pool:
            if file:
                pool.submit(measure_drift, self.load_golden_set(history), file)
            yield

    def _memoize[T](self, key: object, function: Callable[..., T], *arguments: object) -> T:
        """Return `function(*arguments)`. The first thread to request `key` calls it; all get its outcome."""
        new_future: Future[T] = Future()
        if (cached_future := self._cache.setdefault(key, new_future)) is new_future:
            try:
                new_future.set_result(function(*arguments))
            except BaseException as error:
                new_future.set_exception(error)
        result: T = cached_future.result()
        return result


def compute_fingerprint(
    scores_sha256: str, scores: Floats, threshold: float | None, settings: Settings
) -> str:
    """Hash `scores_sha256` with the predictions for `scores` at `threshold` under `settings`.

    Thresholds that give the same predictions give the same fingerprint.
    """
    predictions = b"" if threshold is None else np.packbits(settings.flag_scores(scores, threshold)).tobytes()
    return sha256(scores_sha256.encode() + predictions).hexdigest()


def require_threshold(policy: Policy, threshold: float | None) -> float | None:
    """Return `threshold`, or None if the task of `policy` has none. Refuse a missing or non-finite value."""
    if not policy.task_spec.requires_threshold:
        return None
    if threshold is None:
        raise RefusedError(
            f"the version has no threshold, which task {policy.device.task!r} requires: pass --threshold, "
            "or set `threshold` under [device]"
        )
    if not math.isfinite(threshold):
        raise RefusedError(f"threshold must be a finite number, got {threshold}")
    return threshold


def _measure_on_golden(
    golden: Golden, policy: Policy, scores: Floats, threshold: float | None
) -> Performance:
    return Performance(Cases(scores, golden.label, golden.groups, golden.patient), threshold, policy.settings)
