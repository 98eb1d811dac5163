"""`replay` checks each entry's state against the one before."""

import json

import pytest

from governance.services.transitions import find_invalid_transitions
from tests.audit.helpers import ACTOR, read_bodies, rewrite_log
from tests.stored_formats import open_workspace, unpack_fixture


@pytest.mark.parametrize("kind", ["invented", "comparison", "acceptance"])
def test_a_signed_entry_that_releases_a_version_without_cause_is_a_difference(icu_on_each_database, kind):
    workspace = icu_on_each_database
    state = workspace.log.get_state("icu")
    state["released"]["version"] = "rejected"
    entry = workspace.log.append(kind, {"state": state}, actor=ACTOR, device="icu")
    assert [finding.seq for finding in workspace.replay("icu").differences] == [entry["seq"]]


def test_a_wrong_state_is_found_in_every_kind_of_entry(tmp_path):
    with open_workspace(unpack_fixture(1, tmp_path)) as workspace:
        log, altered_kinds = workspace.log, set()
        assert not list(find_invalid_transitions(log, "icu"))
        # Each state gains one more use of the golden set than the one before it.
        entries, altered_seqs = [json.loads(body) for body in read_bodies(log)], []
        for entry in entries:
            if entry["device"] == "icu" and "state" in entry:
                altered_seqs.append(entry["seq"])
                altered_kinds.add(entry["kind"])
                entry["state"]["golden_uses"] += len(altered_seqs)
        rewrite_log(log, map(json.dumps, entries))
        assert [entry["seq"] for entry, _ in find_invalid_transitions(log.stored, "icu")] == altered_seqs
        assert len(altered_kinds) == 15
