"""Delivery to stand-ins on loopback, and to a real Alertmanager."""

import base64
import contextlib
import logging
import sys

import pytest

from tests.support.alertmanager import Receiver, real_alertmanager
from tests.support.processes import eventually, execute, free_port
from tests.support.streams import feed, healthy, scaled
from trainvitals_daemon.detectors.incidents import Incidents
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.sinks.courier import Limits
from trainvitals_daemon.sinks.notifier import Notifier

WARNING, CRITICAL, EXPLAINED, ENDED = feed(
    Incidents(), scaled(scaled(healthy(noise=0.01), 200, 203, grad_norm=6), 203, loss=3)
)


def changed(event, **fields):
    return event._replace(row=event.row | fields)


@pytest.fixture
def notifier(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.ExitStack() as stack:

        def build(alertmanagers=(), webhooks=(), **limits):
            quick = {"retry_seconds": (0, 0), "firing_seconds": 0, "close_seconds": 30} | limits
            return stack.enter_context(contextlib.closing(Notifier(alertmanagers, webhooks, Limits(**quick))))

        yield build


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


def outcomes(sender, receiver="webhook"):
    return tuple(sender.counts()[receiver, outcome] for outcome in ("delivered", "failed", "dropped"))


def test_webhook_hears_of_raise_escalation_and_end(notifier, receiver):
    sender = notifier(webhooks=[receiver.url])
    for event in (WARNING, CRITICAL, EXPLAINED, ENDED):
        sender.publish("job", 2, event)
    sender.end_attempt("job", 2)
    sender.close()

    assert [body["change"] for body in receiver.bodies] == ["raised", "escalated", "ended"]
    assert receiver.bodies[1]["text"].startswith("trainvitals: job: CRITICAL grad_spike at step 200: ")
    assert receiver.bodies[2]["text"] == "trainvitals: job: RESOLVED grad_spike from step 200 to 203"
    assert receiver.bodies[2].items() >= {"run": "job", "attempt": 2, **ENDED.row}.items()
    assert outcomes(sender) == (3, 0, 0)


def test_names_stay_text(notifier, receiver):
    sender = notifier(webhooks=[receiver.url])
    sender.publish("<!channel> R&D @here", 1, changed(WARNING, message="<@U1> <http://x|y>"))
    sender.close()

    (body,) = receiver.bodies
    assert "&lt;!channel&gt; R&amp;D" in body["text"]
    assert not any(part in body["text"] for part in ("<", ">", "@here"))
    assert (body["run"], body["mrkdwn"]) == ("<!channel> R&D @here", False)


def test_end_of_an_attempt_resolves_only_its_own(notifier, receiver):
    with Receiver() as manager:
        sender = notifier([manager.url], [receiver.url])
        sender.publish("job", 1, CRITICAL)
        sender.publish("job", 2, CRITICAL)
        sender.end_attempt("job", 1)
        sender.close()

    states = {alert["labels"]["attempt"]: "endsAt" in alert for alert in manager.bodies[-1]}
    assert states == {"1": True, "2": False}
    assert receiver.bodies[-1]["text"].endswith("the job ended with grad_spike from step 200 still open")


@pytest.mark.parametrize("path", ["/am", "/am/", "/am/api/v2/alerts"])
def test_firing_alert_is_repeated_unchanged(notifier, receiver, path):
    notifier([receiver.url + path], repeat_seconds=0.01).publish("job", 1, WARNING)
    eventually(lambda: len(receiver.bodies) >= 3)

    assert receiver.bodies[0] == receiver.bodies[1] == receiver.bodies[2]
    assert set(receiver.paths) == {"/am/api/v2/alerts"}


def test_incidents_of_one_kind_do_not_resolve_each_other(notifier, receiver):
    sender = notifier([receiver.url])
    for event in (CRITICAL, changed(CRITICAL, step=300), ENDED, changed(ENDED, step=300, end_step=301)):
        sender.publish("job", 1, event)
    sender.publish("job", 1, changed(EXPLAINED, end_step=203))
    sender.close()

    assert ["endsAt" in alert for (alert,) in receiver.bodies] == [False, False, False, True]
    assert len({alert["startsAt"] for (alert,) in receiver.bodies}) == 1


@pytest.mark.parametrize(
    ("statuses", "tries", "expected"),
    [([503, 429], 3, (1, 0, 0)), ([500] * 9, 3, (0, 1, 0)), ([404], 1, (0, 1, 0)), ([307], 1, (0, 1, 0))],
)
def test_retries_are_bounded(notifier, statuses, tries, expected):
    with Receiver(statuses) as receiver:
        sender = notifier(webhooks=[receiver.url])
        sender.publish("job", 1, WARNING)
        eventually(lambda: any(outcomes(sender)))
    assert (len(receiver.bodies), outcomes(sender)) == (tries, expected)


def test_stuck_receiver_holds_up_nobody_and_keeps_the_newest(notifier, receiver):
    with Receiver() as stuck:
        stuck.answering.clear()
        sender = notifier([receiver.url], [stuck.url], queued=3, request_seconds=300)
        for step in range(10):
            sender.publish("job", 1, changed(WARNING, step=step))
            eventually(lambda: stuck.bodies and len(receiver.bodies) > step)  # noqa: B023
        assert outcomes(sender) == (0, 0, 6)
        stuck.answering.set()
        sender.close()
    assert [body["step"] for body in stuck.bodies] == [0, 7, 8, 9]


def test_close_gives_up_on_a_stuck_receiver(notifier, receiver):
    receiver.answering.clear()
    sender = notifier(webhooks=[receiver.url], request_seconds=3000, close_seconds=0.05)
    sender.publish("job", 1, WARNING)
    sender.publish("job", 1, CRITICAL)
    sender.close()
    assert outcomes(sender) == (0, 0, 2)


def test_login_works_and_no_url_is_logged(notifier, receiver, caplog):
    caplog.set_level(logging.DEBUG)
    alive = receiver.url.replace("//", "//me:p%40ss%E2%82%AC@") + "/hidden"
    sender = notifier(webhooks=[alive, f"http://me:hidden@127.0.0.1:{free_port()}/hidden"])
    sender.publish("job", 1, WARNING)
    sender.close()

    assert receiver.logins == ["Basic " + base64.b64encode("me:p@ss€".encode()).decode()]
    assert outcomes(sender) == (1, 1, 0)
    assert "webhook 2: a notification was not delivered: ConnectionError" in caplog.text
    assert "hidden" not in caplog.text


@pytest.mark.parametrize(
    "url", ["hidden", "ftp://127.0.0.1/hidden", "http://127.0.0.1:hidden", "http://[hidden"]
)
def test_malformed_url_is_refused_without_being_shown(url):
    with pytest.raises(UserError, match=r"^webhook 1 is not an http:// or https:// URL$"):
        Notifier(webhooks=[url])


def test_without_receivers_no_http_library_is_loaded():
    script = "import sys, trainvitals_daemon.sinks.notifier as n; n.Notifier().close(); print(*sys.modules)"
    assert "requests" not in execute(sys.executable, "-c", script).stdout.split()


def test_real_alertmanager_gets_the_alert_its_escalation_and_its_resolution(notifier, folder):
    def severities(alerts):
        return [alert["labels"]["severity"] for alert in alerts]

    with real_alertmanager(folder) as manager:
        sender = notifier([manager.url])
        sender.publish("job", 1, WARNING)
        (alert,) = eventually(lambda: manager.notified("firing"))
        labels = {"run": "job", "attempt": "1", "kind": "grad_spike", "severity": "warning"}
        assert alert["labels"] == {"alertname": "trainvitals_grad_spike", **labels}
        assert (alert["annotations"]["step"], alert["annotations"]["last_healthy_step"]) == ("200", "199")

        sender.publish("job", 1, CRITICAL)
        eventually(
            lambda: "critical" in severities(manager.notified("firing")) and manager.notified("resolved")
        )
        assert severities(manager.firing()) == ["critical"]

        sender.publish("job", 1, ENDED)
        eventually(lambda: severities(manager.notified("resolved")) == ["warning", "critical"])
        assert manager.notified("resolved")[-1]["annotations"]["end_step"] == "203"
        assert manager.firing() == []


def test_incident_shorter_than_the_group_wait_still_pages(notifier, folder):
    with real_alertmanager(folder, group_wait="500ms") as manager:
        sender = notifier([manager.url], firing_seconds=200)
        sender.publish("job", 1, CRITICAL)
        sender.publish("job", 1, ENDED)
        assert eventually(lambda: manager.notified("firing"))
