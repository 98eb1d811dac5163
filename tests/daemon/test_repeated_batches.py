"""The daemon reports a batch that repeats earlier rows or is misdated."""

from datetime import date

from tests.daemon.helpers import WEBHOOK_SETTINGS, create_daemon, write_settings, write_submission
from tests.helpers import simulate_cohort


def test_a_repeated_or_misdated_batch_sends_a_notification(timed_workspace, webhook):
    write_settings(timed_workspace, WEBHOOK_SETTINGS)
    daemon = create_daemon(timed_workspace)
    daemon.run_once()
    misdated = simulate_cohort("b").with_columns(scored_at=date(2025, 10, 5))
    write_submission(timed_workspace, "1", batch=simulate_cohort("a"), period="2025-10-01/2025-10-31")
    write_submission(timed_workspace, "2", batch=simulate_cohort("a"), period="2025-11-01/2025-11-30")
    write_submission(timed_workspace, "3", batch=misdated, period="2025-12-01/2025-12-31")
    daemon.run_once()
    assert webhook.list_titles() == ["icu: Refused"] * 2
    assert "all rows repeat iteration 0" in str(webhook.notifications[0])
    assert "outside the stated period" in str(webhook.notifications[1])
