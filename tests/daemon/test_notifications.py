"""Watchdogs and notifications."""

import json
import resource

from governance.daemon import monitoring
from tests.daemon.helpers import (
    MAIL_SETTINGS,
    WEBHOOK_SETTINGS,
    create_daemon,
    register_device,
    serve_webhook,
    write_settings,
    write_submission,
)
from tests.helpers import PASSWORD, create_signer, run_command, simulate_candidate, simulate_cohort


def list_findings(workspace):
    return [(entry["watch"], entry["time"][5:10]) for entry in workspace.log.find(kind="watchdog")]


def run_days(workspace, clock, days):
    """Run one cycle a day for `days` days, and restart the daemon weekly."""
    for number in range(days):
        if number % 7 == 0:
            daemon = create_daemon(workspace)
        clock.advance(days=1, seconds=1)
        daemon.run_once()


def test_a_missing_batch_is_reported_once_and_again_after_the_next_batch(timed_workspace, clock, webhook):
    write_settings(timed_workspace, WEBHOOK_SETTINGS + "[devices.icu]\nbatch_overdue_days = 5")
    run_days(timed_workspace, clock, 12)
    timed_workspace.evaluate("icu", batch=simulate_cohort("a"), period="2026-01-01/2026-01-10")
    run_days(timed_workspace, clock, 3)
    timed_workspace.evaluate("icu", batch=simulate_cohort("old"), period="2025-12-01/2025-12-31")
    run_days(timed_workspace, clock, 9)
    assert list_findings(timed_workspace) == [("batch", "01-06"), ("batch", "01-18")]
    assert webhook.list_titles() == ["icu: Overdue"] * 2
    assert "The latest is for 2026-01-01/2026-01-10" in webhook.notifications[1]["message"]


def test_a_batch_dated_in_the_future_neither_triggers_nor_suppresses_the_watchdog(timed_workspace, clock):
    write_settings(timed_workspace, "[devices.icu]\nbatch_overdue_days = 5")
    timed_workspace.evaluate("icu", batch=simulate_cohort("typo"), period="2062-01-01/2062-01-01")
    run_days(timed_workspace, clock, 3)
    timed_workspace.evaluate("icu", batch=simulate_cohort("a"), period="2026-01-02/2026-01-03")
    run_days(timed_workspace, clock, 6)
    assert list_findings(timed_workspace) == [("batch", "01-09")]


def test_overdue_labels_are_reported_once_for_the_batches_that_lack_them(timed_workspace, clock):
    write_settings(timed_workspace, "[devices.icu]\nlabels_overdue_days = 10")
    for name in ("2025-10-01", "2025-11-01", "2025-12-01", "2025-12-31"):
        timed_workspace.evaluate("icu", batch=simulate_cohort(name).drop("label"), period=f"{name}/{name}")
    timed_workspace.labels("icu", simulate_cohort("2025-11-01"))
    run_days(timed_workspace, clock, 15)
    assert list_findings(timed_workspace) == [("labels", "01-02"), ("labels", "01-11")]
    assert [entry["iterations"] for entry in timed_workspace.log.find(kind="watchdog")] == [[0, 2], [3]]


def test_an_overdue_review_capa_and_conditional_approval_are_each_reported_once(
    timed_workspace, clock, tmp_path
):
    register_device(
        timed_workspace, tmp_path, "ward", extra="[deadlines]\nreview = 2\nconditions = 4\ncapa = 6"
    )
    timed_workspace.accounts.add("reviewer", PASSWORD, roles=["reviewer"], full_name="Clinical Reviewer")
    shifted_cases = simulate_cohort("a", shift=2, sensitivity=0.5)
    timed_workspace.evaluate("ward", candidate=simulate_candidate(seed=1), version="v1", batch=shifted_cases)
    timed_workspace.evaluate("ward", candidate=simulate_candidate(0.7), version="v2")
    run_days(timed_workspace, clock, 8)
    timed_workspace.acknowledge("ward", create_signer())
    run_days(timed_workspace, clock, 2)
    assert list_findings(timed_workspace) == [("review", "01-03"), ("conditions", "01-05"), ("capa", "01-07")]


def test_the_log_is_verified_and_a_checkpoint_written_on_schedule(timed_workspace, clock, tmp_path):
    write_settings(
        timed_workspace, f'[checkpoints]\nfolder = "{tmp_path}/checkpoints"\nschedule = "0 4 * * 1"'
    )
    run_days(timed_workspace, clock, 12)
    clock.advance(days=20)
    run_days(timed_workspace, clock, 1)
    checkpoint_paths = sorted((tmp_path / "checkpoints").iterdir())
    assert [path.name[:8] for path in checkpoint_paths] == ["20260105", "20260112", "20260203"]
    assert (
        timed_workspace.audit.verify(checkpoint_paths[0]).kept_size
        and timed_workspace.log.count(kind="verification") == 13
    )


def test_altered_evidence_is_reported_once(timed_workspace, clock, webhook):
    write_settings(timed_workspace, WEBHOOK_SETTINGS)
    evidence_path = timed_workspace.store.get_path(
        timed_workspace.log.find_last(kind="policy")["golden"]["file"]["sha256"]
    )
    evidence_path.chmod(0o600)
    evidence_path.write_text("changed")
    run_days(timed_workspace, clock, 9)
    assert webhook.list_titles() == ["THE LOG DOES NOT VERIFY"] and len(list_findings(timed_workspace)) == 1


def test_a_log_that_rejects_entries_is_still_reported_and_the_finding_logged_later(
    timed_workspace, clock, webhook
):
    write_settings(timed_workspace, WEBHOOK_SETTINGS)
    create_daemon(timed_workspace).run_once()
    write_submission(timed_workspace, "1", batch=simulate_cohort("a"))
    (timed_workspace.home / "checkpoint").rename(timed_workspace.home / "elsewhere")
    run_days(timed_workspace, clock, 9)
    assert (
        len(webhook.notifications) == 1
        and "DOES NOT VERIFY" in webhook.list_titles()[0]
        and list_findings(timed_workspace) == []
    )

    (timed_workspace.home / "elsewhere").rename(timed_workspace.home / "checkpoint")
    run_days(timed_workspace, clock, 2)
    assert len(webhook.notifications) == len(list_findings(timed_workspace)) == 1


def test_a_full_disk_is_reported_and_loses_nothing(timed_workspace, clock, webhook):
    write_settings(timed_workspace, WEBHOOK_SETTINGS)
    daemon = create_daemon(timed_workspace)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    daemon.run_once()
    write_submission(timed_workspace, "1", batch=simulate_cohort("a"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        for _ in range(12):
            clock.advance(minutes=1)
            daemon.run_cycle()
        problems = monitoring.check_health(daemon.runner).problems
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert webhook.list_titles() == ["icu: The daemon is failing"] and "inbox/icu" in problems

    clock.advance(minutes=15)
    daemon.run_cycle()
    assert (
        timed_workspace.status("icu").iterations
        == len(list_findings(timed_workspace))
        == len(webhook.notifications)
        == 1
    )


def test_a_new_receiver_gets_only_later_entries_from_any_interface(timed_workspace, webhook):
    timed_workspace.evaluate("icu", batch=simulate_cohort("a", sensitivity=0.4))
    write_settings(timed_workspace, WEBHOOK_SETTINGS)
    create_daemon(timed_workspace).run_once()
    assert webhook.notifications == []
    timed_workspace.evaluate("icu", batch=simulate_cohort("b"))
    entry = timed_workspace.evaluate("icu", batch=simulate_cohort("c", sensitivity=0.4))
    for _ in range(2):
        create_daemon(timed_workspace).run_once()
    assert webhook.list_titles() == ["icu: ALARM"]
    message = webhook.notifications[0]["message"]
    assert "field-floor (fired)" in message and message.endswith(f"audit show {entry.seq}")


def test_notifications_are_routed_by_event_and_device(timed_workspace, webhook, tmp_path):
    register_device(timed_workspace, tmp_path, "ward")
    write_settings(
        timed_workspace, WEBHOOK_SETTINGS + 'events = ["approval", "signature"]\ndevices = ["ward"]'
    )
    timed_workspace.accounts.add("reviewer", PASSWORD, roles=["reviewer"], full_name="Clinical Reviewer")
    daemon = create_daemon(timed_workspace)
    daemon.run_once()
    for device in ("icu", "ward"):
        timed_workspace.evaluate(device, candidate=simulate_candidate(seed=1), version="v1")
        timed_workspace.evaluate(device, candidate=simulate_candidate(0.4), version="v2")
        timed_workspace.suspend(device, create_signer(reason="Jane Doe was harmed."))
    daemon.run_once()
    assert webhook.list_titles() == ["ward: APPROVE", "ward: Suspension"]
    assert "Jane" not in json.dumps(webhook.notifications)


def test_a_receiver_that_is_down_loses_nothing_and_blocks_no_other(timed_workspace, clock, webhook, tmp_path):
    with serve_webhook() as other_webhook:
        (tmp_path / "url").write_text(other_webhook.url + "\n")
        write_settings(
            timed_workspace, WEBHOOK_SETTINGS + f'[receivers.other]\nurl = {{ file = "{tmp_path}/url" }}'
        )
        daemon = create_daemon(timed_workspace)
        webhook.is_down = True
        daemon.run_once()
        for name in "ab":
            timed_workspace.evaluate("icu", batch=simulate_cohort(name, sensitivity=0.4))
        for _ in range(100):
            daemon.run_once()
            clock.advance(seconds=5)
        assert other_webhook.list_titles() == ["icu: ALARM", "icu: ALARM", "The daemon is failing"]
        assert webhook.request_count < 24 and list(monitoring.check_health(daemon.runner).problems) == [
            "notices/hook"
        ]
        metrics = {
            family.name: family.samples
            for family in monitoring.MetricsCollector(daemon.runner, daemon.notifiers).collect()
        }
        assert [sample.value for sample in metrics["governance_notice_backlog"]] == [3, 0]
        assert metrics["governance_job_failures"][0].value > 1
        assert "s3cret" not in json.dumps(timed_workspace.log.find())

        webhook.is_down = False
        clock.advance(minutes=15)
        create_daemon(timed_workspace).run_once()
        assert (
            webhook.notifications == other_webhook.notifications
            and monitoring.check_health(daemon.runner).problems == {}
        )


def test_user_text_is_not_interpreted_as_markup(timed_workspace, webhook, mailbox):
    write_settings(timed_workspace, WEBHOOK_SETTINGS + MAIL_SETTINGS)
    daemon = create_daemon(timed_workspace)
    daemon.run_once()
    version = "<!channel> @here <b>x</b> [a](http://127.0.0.1/)"
    write_submission(timed_workspace, "1", candidate=simulate_candidate(0.4), version=version)
    write_submission(timed_workspace, "2\r\nBcc: other@example.org", batch="missing.csv")
    daemon.run_once()

    assert mailbox.recipients == ["quality@example.org"] * 2
    assert [message["Subject"] for message in mailbox.messages] == [
        "[governance] icu: REJECT",
        "[governance] icu: Refused",
    ]
    assert all(message["Bcc"] is None for message in mailbox.messages)
    texts = [part.get_content() for part in mailbox.messages[0].walk() if not part.is_multipart()]
    for text in (*texts, webhook.notifications[0]["message"]):
        assert "channel" in text and not any(
            markup in text for markup in ("<!channel", "@here", "<b>", "](http")
        )
    assert version in webhook.notifications[0]["message"].replace("\u200b", "")


def test_notify_tries_each_receiver(icu, webhook, mailbox):
    write_settings(icu, WEBHOOK_SETTINGS + MAIL_SETTINGS)
    webhook.is_down = True
    process = run_command(icu.home, "notify", "--json")
    assert (process.returncode, json.loads(process.stdout), process.stderr) == (
        1,
        {"hook": False, "mail": True},
        "",
    )
    assert mailbox.messages[0]["Subject"] == "[governance] Test"
