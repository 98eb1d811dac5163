"""The suspension that a log recovery causes, in the console and the reports."""

from tests.web.conftest import start_console
from tests.web.helpers import extract_text, sign_action


def test_a_reviewer_sees_why_a_recovery_suspended_the_device_and_resumes_it(reviewed, tmp_path):
    workspace = reviewed
    workspace.log.checkpoint_file.unlink()
    workspace.with_principal("reviewer", frozenset({"admin"})).audit.recover("Restored an older dump.")
    workspace.report.decision("icu", 0, tmp_path / "decision.html")
    assert "The device is suspended" in (tmp_path / "decision.html").read_text()

    with start_console(workspace) as console:
        client = console.use_session("reviewer")
        assert client.get("/devices/icu").status_code == 200
        page = extract_text(client.get("/devices/icu/sign/suspension"))
        assert "By a recovery of the log" in page and "Restored an older dump." in page
        assert sign_action(console, "suspension")["kind"] == "resumption"
    assert not workspace.status("icu").suspended
