"""Replay of a workspace that 0.1.0 wrote under its starter, with simulated batches that it misclassified."""

import shutil
from pathlib import Path

import pytest

from governance import Workspace
from governance.history.entries import Iteration
from governance.policy.outcomes import Alarm
from governance.services.replay_differences import list_differences
from tests.helpers import run_command, run_json_command
from tests.starter.helpers import DEVICE

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1-corrected-methods.tar.xz"


@pytest.fixture
def home(tmp_path):
    shutil.unpack_archive(FIXTURE, tmp_path, filter="data")
    return tmp_path / "workspace"


def test_replay_lists_corrected_results_without_failing(home):
    exit_code, replay = run_json_command(home, "audit", "replay", DEVICE)
    assert (exit_code, replay["recomputed"], replay["differences"]) == (0, 4, [])
    alarm_changes = {
        change["iteration"]: change["what"]
        for change in replay["method_changes"]
        if change["what"].startswith("alarm")
    }
    # The misses' labels were pending in the second batch, and only alerts were labelled in the third.
    assert alarm_changes[1] == "alarm was recorded as CLEAR, but recomputed as UNDETERMINED"
    assert alarm_changes[2] == "alarm was recorded as ALARM, but recomputed as UNDETERMINED"
    assert 0 not in alarm_changes
    assert "a corrected method changes" in run_command(home, "audit", "replay", DEVICE).stdout


def test_a_wrong_figure_or_alarm_in_an_old_entry_is_still_a_real_difference(home):
    with Workspace(home) as workspace:
        entry = Iteration.model_validate(next(workspace.audit.list(kind="iteration")))
    wrong_figures = entry.figures | {"field.sensitivity": entry.figures["field.specificity"]}
    for update in ({"figures": wrong_figures}, {"alarm": Alarm.ALARM}):
        real, corrected = list_differences(entry.model_copy(update=update), entry)
        assert (len(real), corrected) == (1, [])
