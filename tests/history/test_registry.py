"""Every kind of entry has one registration, whose model describes what is stored."""

import ast
import re
from datetime import timedelta
from pathlib import Path
from typing import get_args

import pytest

from governance import Workspace
from governance.daemon.settings import NotificationEvent
from governance.history.entries import Entry
from governance.history.events import EventPayload, StateCorrectionEvent
from governance.history.registry import ENTRY_KINDS
from tests.helpers import PASSWORD
from tests.stored_formats import open_workspace, unpack_fixture

ROOT = Path(__file__).parents[2]


def assert_entries_match_models(workspace):
    """Assert that each entry parses, and that its model declares every stored key. Return the kinds."""
    entries = list(workspace.audit.list())
    for entry in entries:
        Entry.model_validate(entry)
        model = ENTRY_KINDS[entry["kind"]].model
        parsed = model.model_validate(entry)
        payload = {key: value for key, value in entry.items() if key not in Entry.model_fields}
        assert payload.keys() <= model.model_fields.keys()
        if isinstance(parsed, EventPayload):
            assert parsed.dump_payload().items() >= payload.items()
    return {entry["kind"] for entry in entries}


@pytest.mark.parametrize("format_version", [1, 2])
def test_each_entry_of_a_stored_format_matches_its_model(format_version, tmp_path):
    with Workspace(unpack_fixture(format_version, tmp_path)) as workspace:
        assert {"init", "iteration", "account", "acceptance"} <= assert_entries_match_models(workspace)


def test_each_entry_that_the_audit_package_writes_matches_its_model(tmp_path):
    with open_workspace(unpack_fixture(1, tmp_path)) as workspace:
        # The fixture has no signing key, so its first write is a recovery.
        workspace.login("reviewer", PASSWORD).audit.recover("The key is lost.", new_key=True)
        workspace.audit.export(tmp_path / "log.jsonl")
        assert {"upgrade", "export"} <= assert_entries_match_models(workspace)
    with Workspace.create(tmp_path / "home") as workspace:
        workspace.log.checkpoint_file.unlink()
        workspace.audit.recover("The checkpoint was deleted.")
        workspace.audit.rotate_key("Yearly rotation.")
        past = workspace.log.clock() - timedelta(days=30)
        workspace.log.clock = lambda: past
        workspace.audit.correct_clock("The clock was ahead.")
        assert {"key_rotation", "recovery", "clock_correction"} <= assert_entries_match_models(workspace)


def test_each_kind_that_the_source_appends_by_name_is_registered():
    kinds = {
        node.args[0].value
        for path in (ROOT / "governance").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "append"
        if len(node.args) == 2 and isinstance(getattr(node.args[0], "value", None), str)
    }
    assert "init" in kinds and kinds <= ENTRY_KINDS.keys()


def test_each_payload_model_is_registered():
    models = {*EventPayload.__subclasses__(), *StateCorrectionEvent.__subclasses__()} - {StateCorrectionEvent}
    assert models <= {kind.model for kind in ENTRY_KINDS.values()}


def test_the_manual_lists_exactly_the_registered_kinds():
    table = (ROOT / "docs/audit.md").read_text().partition("| Kind of entry")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", table)) == ENTRY_KINDS.keys()


def test_each_registered_notification_event_can_be_subscribed_to():
    events = {
        event for kind in ENTRY_KINDS.values() if isinstance(kind.notifies, tuple) for event in kind.notifies
    }
    assert events and events <= set(get_args(NotificationEvent))
