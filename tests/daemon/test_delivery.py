"""Delivery to recipients that reject notifications or are slow, and the payloads for chat services."""

import json
import ssl
import subprocess

import pytest
from apprise.plugins.slack import NotifySlack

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
from tests.helpers import run_command, simulate_cohort


def raise_alarm(workspace, name, device="icu"):
    return workspace.evaluate(device, batch=simulate_cohort(name, sensitivity=0.4)).seq


def run_minutes(daemon, clock, minute_count):
    for _ in range(minute_count):
        daemon.run_once()
        clock.advance(minutes=1)


def get_notified_seqs(webhook):
    return [int(notification["message"].split()[-1]) for notification in webhook.notifications]


@pytest.mark.parametrize("parameter", ["to", "cc", "bcc"])
def test_a_rejected_address_affects_no_other_recipient(
    timed_workspace, clock, mailbox, monkeypatch, parameter
):
    suffix = ",left@example.org" if parameter == "to" else f"&{parameter}=left@example.org"
    monkeypatch.setenv("MAIL_URL", mailbox.url + suffix)
    mailbox.rejected_addresses.add("left@example.org")
    write_settings(timed_workspace, MAIL_SETTINGS)
    daemon = create_daemon(timed_workspace)
    daemon.run_once()
    for name in "ab":
        raise_alarm(timed_workspace, name)
        run_minutes(daemon, clock, 2)
    run_minutes(daemon, clock, 3)
    subjects = [message["Subject"].removeprefix("[governance] ") for message in mailbox.messages]
    assert subjects == ["icu: ALARM", "icu: ALARM", "The daemon is failing"]
    assert mailbox.recipients == ["quality@example.org"] * 3
    assert (
        "recipient 2 of 2 of the receiver mail" in timed_workspace.log.find_last(kind="watchdog")["message"]
    )

    mailbox.rejected_addresses.clear()
    clock.advance(minutes=15)
    create_daemon(timed_workspace).run_once()
    assert mailbox.recipients[3:] == ["left@example.org"] * 3
    assert monitoring.check_health(daemon.runner).problems == {}


def test_an_added_recipient_gets_no_history(timed_workspace, mailbox, monkeypatch):
    write_settings(timed_workspace, MAIL_SETTINGS)
    create_daemon(timed_workspace).run_once()
    raise_alarm(timed_workspace, "a")
    create_daemon(timed_workspace).run_once()
    raise_alarm(timed_workspace, "b")
    monkeypatch.setenv("MAIL_URL", mailbox.url + ",new@example.org")
    create_daemon(timed_workspace).run_once()
    assert mailbox.recipients == ["quality@example.org", "quality@example.org", "new@example.org"]


def test_a_notification_that_repeatedly_fails_is_reported_and_delays_no_later_one(
    timed_workspace, clock, webhook
):
    write_settings(timed_workspace, WEBHOOK_SETTINGS)
    daemon = create_daemon(timed_workspace)
    daemon.run_once()
    webhook.rejected_texts.append("Iteration 0.")
    rejected_seq = raise_alarm(timed_workspace, "a")
    run_minutes(daemon, clock, 10)
    later_seq = raise_alarm(timed_workspace, "b")
    daemon.run_once()
    assert webhook.list_titles() == ["The daemon is failing", "icu: ALARM"]
    assert f"the notification of entry {rejected_seq}" in webhook.notifications[0]["message"]

    webhook.rejected_texts.clear()
    clock.advance(minutes=15)
    create_daemon(timed_workspace).run_once()
    assert get_notified_seqs(webhook)[1:] == [later_seq, rejected_seq]


def test_a_recovered_receiver_gets_queued_notifications_before_a_new_one(timed_workspace, webhook):
    write_settings(timed_workspace, WEBHOOK_SETTINGS)
    daemon = create_daemon(timed_workspace)
    seqs = []
    daemon.run_once()
    for name, webhook.is_down in zip("abcd", (True, True, True, False), strict=True):
        seqs.append(raise_alarm(timed_workspace, name))
        daemon.run_once()
    assert get_notified_seqs(webhook) == seqs


def test_a_webhook_that_takes_five_seconds_gets_a_notification_once(timed_workspace, webhook):
    write_settings(timed_workspace, WEBHOOK_SETTINGS)
    daemon = create_daemon(timed_workspace)
    webhook.delay_seconds = 5
    daemon.run_once()
    raise_alarm(timed_workspace, "a")
    daemon.run_once()
    assert webhook.request_count == 1 and not daemon.runner.errors


def test_a_refused_batch_is_reported_from_any_interface(icu, webhook, tmp_path):
    write_settings(icu, WEBHOOK_SETTINGS)
    create_daemon(icu).run_once()
    simulate_cohort("a").drop("score").write_csv(tmp_path / "march.csv")
    assert run_command(icu.home, "evaluate", "icu", "--batch", tmp_path / "march.csv").returncode == 2
    write_submission(icu, "april", batch=simulate_cohort("b").drop("score"))
    create_daemon(icu).run_once()
    assert webhook.list_titles() == ["icu: Refused"] * 2
    for notification, name in zip(webhook.notifications, ("march.csv", "april"), strict=True):
        assert name in notification["message"] and "score" in notification["message"]


@pytest.fixture
def get_alarm_payload(timed_workspace, tmp_path, monkeypatch):
    def get_payload(server, url):
        register_device(
            timed_workspace,
            tmp_path,
            "ward",
            extra='hazard = "H-02"\nrationale = "Septic patients are *missed*."',
        )
        monkeypatch.setenv("HOOK_URL", url)
        write_settings(timed_workspace, WEBHOOK_SETTINGS)
        create_daemon(timed_workspace).run_once()
        raise_alarm(timed_workspace, "a", "ward")
        create_daemon(timed_workspace).run_once()
        (payload,) = server.notifications
        return payload

    return get_payload


def assert_alarm_lines(lines, rationale):
    assert lines[0] == "Iteration 0." and lines[2].startswith("field-floor (fired): ")
    assert "0.65" in lines[2] and lines[3:5] == [f"Rationale: {rationale}", "Hazard: H-02"]


def test_a_slack_alarm_names_its_cause_and_links_no_image(webhook, monkeypatch, get_alarm_payload):
    monkeypatch.setattr(NotifySlack, "webhook_url", f"http://127.0.0.1:{webhook.server_port}")
    webhook.response_body = b"ok"
    payload = get_alarm_payload(webhook, "slack://T000/B000/dummy")
    assert payload["attachments"][0]["title"] == "[governance] ward: ALARM"
    assert_alarm_lines(payload["attachments"][0]["text"].splitlines(), "Septic patients are *missed*.")
    assert "http" not in json.dumps(payload)


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_a_teams_alarm_has_a_paragraph_for_each_line_and_links_no_image(tmp_path, get_alarm_payload):
    pem_path = tmp_path / "server.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=127.0.0.1 -keyout - -out -"
    pem_path.write_bytes(subprocess.run(command.split(), check=True, capture_output=True).stdout)
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(pem_path)
    with serve_webhook(tls_context) as server:
        payload = get_alarm_payload(server, f"workflows://127.0.0.1:{server.server_port}/id/dummy?verify=no")
    title, body = payload["attachments"][0]["content"]["body"]
    assert title["text"] == "[governance] ward: ALARM" and body["wrap"]
    assert_alarm_lines(body["text"].split("\n\n"), r"Septic patients are \*missed\*.")
