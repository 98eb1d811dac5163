"""Registering a device's policy and golden set, and changing them."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from copy import replace
from hashlib import sha256
from pathlib import Path

from governance.audit.queries import LogReader
from governance.errors import RefusedError
from governance.evaluation.measurement import Measurer, require_threshold
from governance.evidence.store import Evidence, Source, StagedFile
from governance.hashing import hash_values
from governance.history.entries import GoldenSet, Registration, Version
from governance.history.records import Record, VersionRecord, read_path, stream_records
from governance.history.repository import DeviceHistory, parse_policy
from governance.ingest.golden_set import Golden, load_golden
from governance.ingest.row_hashes import RowHashes
from governance.metrics.drift.univariate import has_enough_values
from governance.metrics.results import Figure
from governance.policy import lifecycle
from governance.policy.schema import Policy
from governance.policy.state import EntryRef, State
from governance.services.context import WorkspaceContext, validate_reason, validate_version_name
from governance.services.policy_activation import activate_policy, get_golden_file, require_baseline_scores
from governance.toml_files import diff_texts, parse_toml, read_text

# Replaced by the seq of the registration, which is known only under the write lock.
_UNASSIGNED_SEQ = -1


class _RolesRecord(Record):
    roles: list[str] = read_path("account", "roles")


def register_policy(
    context: WorkspaceContext,
    policy: str | os.PathLike[str],
    *,
    golden: Source | None = None,
    in_use: str | None = None,
    reason: str | None = None,
    scores: Mapping[str, Source] | None = None,
) -> Registration:
    """Register the file `policy` for its device.

    See `Workspace.register` for `golden`, `in_use`, `reason` and `scores`.
    """
    context.require_permission("submit")
    with context.record_refusals("register", None):
        text = read_text(policy)
        parsed_policy = parse_toml(text, Policy, Path(policy).name)
    device = parsed_policy.device.id
    with context.record_refusals("register", device), ExitStack() as stack:
        history = DeviceHistory(context.log, device) if context.log.get_state(device) else None
        sources = {"golden": golden} | {
            f"scores of {name}": source for name, source in (scores or {}).items()
        }
        files = {
            role: stack.enter_context(context.store.stage(source, role))
            for role, source in sources.items()
            if source is not None
        }
        in_use = None if in_use is None else validate_version_name(in_use)
        golden_set, versions = _measure_golden_set(context, history, parsed_policy, files, in_use)

        with context.log.transaction() as tx:
            current_history = DeviceHistory(tx, device) if tx.get_state(device) else None
            if (current_history and current_history.state.policy) != (history and history.state.policy):
                raise RefusedError("the active policy changed concurrently; register this one again")
            header = context.create_header(tx)
            active_registration = current_history.registration if current_history else None
            is_first_in_use = active_registration is None and in_use is not None
            entry = Registration(
                **header,
                device=device,
                text=text,
                sha256=sha256(text.encode()).hexdigest(),
                reason=(reason or "").strip(),
                replaces=active_registration.seq if active_registration else None,
                diff=diff_texts(active_registration.text, text) if active_registration else "",
                in_force=True,
                golden=golden_set,
                versions={
                    name: replace(version, policy=tx.next_seq)
                    if version.policy == _UNASSIGNED_SEQ
                    else version
                    for name, version in versions.items()
                },
                version=in_use if is_first_in_use else None,
                fingerprint=versions[str(in_use)].fingerprints[0] if is_first_in_use else None,
                evidence={role: file.evidence for role, file in files.items()},
                state=State(
                    name=parsed_policy.device.name, timezone=parsed_policy.device.timezone, policy=tx.next_seq
                ),
            )
            entry = (
                _apply_policy_change(current_history, entry)
                if current_history
                else _apply_first_registration(entry, parsed_policy)
            )
            if entry.repeated:
                return entry
            for file in files.values():  # Check all first, so that a refusal stores none.
                context.store.require_storable(file)
            for file in files.values():
                file.persist()
            entry = context.append_entry(tx, entry)
        if entry.golden and entry.golden.file == entry.evidence.get("golden"):
            # Cache the golden row hashes now, so that the first batch need not compute them.
            RowHashes(
                context.store, load_golden(context.store, entry.golden.file, parsed_policy)
            ).load_golden_inputs()
        return entry


def _measure_golden_set(
    context: WorkspaceContext,
    history: DeviceHistory | None,
    policy: Policy,
    files: dict[str, StagedFile],
    in_use: str | None,
) -> tuple[GoldenSet | None, dict[str, Version]]:
    """Return the golden set as parsed by `policy`, and the versions registered with scores on it."""
    active_registration = history.registration if history else None
    if history and policy.device.task != history.policy.device.task:
        raise RefusedError(
            f"a device's task cannot change from {history.policy.device.task} to {policy.device.task}; "
            "register another device"
        )
    if (
        history
        and in_use
        and in_use != history.find_records(VersionRecord, kind="policy", limit=1)[0].version
    ):
        raise RefusedError("--in-use applies only to a new device; submit a later version as a candidate")
    file: StagedFile | Evidence | None = files.get("golden") or (
        active_registration.golden.file if active_registration and active_registration.golden else None
    )
    if file is None:
        if files:
            raise RefusedError("--scores requires a golden set, and this device has none")
        if not in_use or active_registration:
            return None, active_registration.versions if active_registration else {}
        figures = {name: Figure(value=value, supplied=True) for name, value in policy.reference.items()}
        version = Version(
            name=in_use,
            threshold=policy.device.threshold,
            fingerprints=[hash_values("in use", in_use)],
            figures=figures,
            scores=None,
            golden=None,
            policy=_UNASSIGNED_SEQ,
        )
        return None, {in_use: version}

    context.progress("Preparing the golden set")
    golden = load_golden(context.store, file, policy)
    is_same_golden_set = bool(
        active_registration
        and active_registration.golden
        and active_registration.golden.file == golden.evidence
    )
    versions = dict(active_registration.versions) if active_registration and is_same_golden_set else {}
    score_files = {
        role.removeprefix("scores of "): staged_file
        for role, staged_file in files.items()
        if role != "golden"
    }
    if in_use and not is_same_golden_set:
        score_files.setdefault(in_use, files["golden"])
    for name, score_file in score_files.items():
        if not history and name != in_use:
            raise RefusedError(
                "--scores applies only to existing versions, when their golden set is replaced"
            )
        existing_version = history.get_version(name) if history else None
        threshold = existing_version.threshold if existing_version else None
        threshold = require_threshold(policy, policy.device.threshold if threshold is None else threshold)
        measurement = Measurer(context.store).measure_candidate(golden, policy, score_file, threshold)
        earlier_fingerprints = existing_version.fingerprints if existing_version else []
        if (
            existing_version
            and existing_version.golden == golden.evidence.sha256
            and measurement.fingerprint not in earlier_fingerprints
        ):
            raise RefusedError(
                f"{name}'s scores on this golden set are already recorded, and the submitted scores differ",
                file=score_file.name,
            )
        versions[name] = Version(
            name=name,
            threshold=threshold,
            fingerprints=[
                *(
                    fingerprint
                    for fingerprint in earlier_fingerprints
                    if fingerprint != measurement.fingerprint
                ),
                measurement.fingerprint,
            ],
            figures=measurement.performance.figures,
            scores=score_file.evidence,
            golden=golden.evidence.sha256,
            policy=_UNASSIGNED_SEQ,
        )
    return _describe_golden_set(golden, policy), versions


def _describe_golden_set(golden: Golden, policy: Policy) -> GoldenSet:
    counts = {name: len(golden.get_sorted_values(name)) for name in policy.columns.numeric}
    counts |= {name: sum(golden.get_category_counts(name).values()) for name in policy.columns.categorical}
    return GoldenSet(
        file=golden.evidence,
        reading=golden.metadata,
        rows=golden.row_count,
        positives=int(golden.label.sum()) if policy.task_spec.has_binary_labels else None,
        unwatched=[name for name, count in counts.items() if not has_enough_values(count)],
    )


def _apply_first_registration(entry: Registration, policy: Policy) -> Registration:
    if not entry.version:
        return entry
    state = lifecycle.release_version(entry.state, policy, entry.ref, entry.version, -1, [], "in use")
    return replace(entry, state=state)


def _apply_policy_change(history: DeviceHistory, entry: Registration) -> Registration:
    def get_content(registration: Registration) -> object:
        scores = {name: version.scores for name, version in registration.versions.items()}
        return registration.text, get_golden_file(registration), scores

    state = history.state
    pending_registration = (
        history.get_registration(state.pending_policy.seq) if state.pending_policy else None
    )
    is_unchanged = get_content(entry) == get_content(history.registration)
    if pending_registration and get_content(entry) == get_content(pending_registration):
        return replace(pending_registration, repeated=True)
    # Registering the active policy again, with a reason, withdraws a pending change.
    if is_unchanged and not (pending_registration and entry.reason):
        return replace(history.registration, repeated=True, in_force=True)
    _check_threshold(history, entry)
    validate_reason(entry.reason, "a change of policy or golden set (--reason)")
    if (
        pending_registration
        and not is_unchanged
        and "golden" not in entry.evidence
        and get_golden_file(pending_registration) != get_golden_file(entry)
    ):
        raise RefusedError(
            f"this would drop the new golden set that is pending approval "
            f"(entry {pending_registration.seq}); "
            "pass it again with --golden and --scores, or withdraw that change first"
        )
    require_baseline_scores(history, entry)
    if is_unchanged or not _has_reviewer(history.reader):
        return replace(entry, state=activate_policy(history, entry, entry.seq))
    pending_state = replace(state, pending_policy=EntryRef(seq=entry.seq, time=entry.time))
    return replace(entry, state=pending_state, in_force=False)


def _check_threshold(history: DeviceHistory, entry: Registration) -> None:
    """Refuse a changed `[device] threshold` that would not apply to the released version's batches."""
    device = parse_policy(entry.text).device
    name = history.state.released_version
    is_changed = device.threshold not in (None, history.policy.device.threshold)
    if not (is_changed and name and entry.golden and history.policy.task_spec.requires_threshold):
        return
    version = entry.versions.get(name) or history.get_version(name)
    if version.threshold not in (None, device.threshold):
        source = "the golden file" if version.scores == entry.golden.file else "its scores on the golden set"
        raise RefusedError(
            f"[device] threshold changes to {device.threshold}, but batches of {name} would "
            f"still be evaluated at {version.threshold}. Another threshold is a new version: run "
            f"`governance evaluate {device.id} --candidate FILE --version NAME "
            f"--threshold {device.threshold}` with {source} as FILE, "
            "and register this change once that version is released"
        )


def _has_reviewer(reader: LogReader) -> bool:
    """Return whether a reviewer ever existed, so that disabling them all does not skip approval."""
    return any("reviewer" in record.roles for record in stream_records(reader, _RolesRecord, kind="account"))
