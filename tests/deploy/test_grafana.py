"""`grafana push`, and the daemon's annotations."""

import os
import time

import pytest
import requests

from tests.deploy.grafana_standin import TOKEN, Grafana
from tests.deploy.querying import BOARDS
from tests.support.processes import eventually, free_port, trainvitals
from tests.support.ranks import Rank
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.deployment.push import push
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.sinks.grafana import Access, access

SAVE, LIST = "POST /grafana/api/dashboards/db", "GET /grafana/api/folders"


@pytest.fixture
def grafana():
    with Grafana() as server:
        yield server
        server.shutdown()


def test_push_is_repeatable_and_takes_the_token_from_either_place(grafana, folder):
    (folder / "token").write_text(f"{TOKEN}\r\n")
    title = 'ML "runs" & <more>'
    first = trainvitals("grafana", "push", "--url", f"{grafana.url}/", "--folder", title, GRAFANA_TOKEN=TOKEN)
    flags = ("--folder", title.lower(), "--token-file", folder / "token")
    second = trainvitals("grafana", "push", *flags, TRAINVITALS_GRAFANA=grafana.url, GRAFANA_TOKEN="stale")

    assert grafana.folders == [{"uid": "f0", "title": title}]
    assert grafana.dashboards == {board["uid"]: ("f0", board) for board in BOARDS.values()}
    assert first.stdout == second.stdout
    assert f"Run overview: {grafana.url}/d/trainvitals-overview/slug" in first.stdout


def test_folder_made_by_another_push_meanwhile_is_used(grafana):
    grafana.folders, grafana.faults = [{"uid": "theirs", "title": "ours"}], {LIST: (200, [])}
    list(push(Access(grafana.url, TOKEN), "ours"))
    assert {folder for folder, _ in grafana.dashboards.values()} == {"theirs"}


@pytest.mark.parametrize(
    ("request_", "status", "body", "said"),
    [
        (LIST, 401, {"message": f"bad key {TOKEN}\x1b[2J"}, "wrong or has expired"),
        (SAVE, 403, {"message": "Access denied"}, "Editor role"),
        (SAVE, 400, {"message": "Cannot save provisioned dashboard"}, "provisioned"),
        (SAVE, 412, {"message": "name-exists"}, "rename it"),
        (SAVE, 409, {}, "rename it"),
        (SAVE, 502, "<h1>Bad gateway</h1>", "HTTP 502"),
        (SAVE, 302, "", "redirects"),
        (LIST, 404, "", "sub-path"),
        (LIST, 200, "<html>Sign in</html>", "not from Grafana's API"),
    ],
)
def test_refusal_is_explained_in_a_line(grafana, request_, status, body, said):
    grafana.faults[request_] = status, body
    with pytest.raises(UserError, match=said) as error:
        list(push(Access(grafana.url, TOKEN), "ours"))
    assert TOKEN not in str(error.value)
    assert str(error.value).isprintable()


def test_server_that_is_down():
    url = f"http://127.0.0.1:{free_port()}"
    done = trainvitals("grafana", "push", "--url", url, GRAFANA_TOKEN=TOKEN, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.endswith(f"at {url}: no connection\n")


@pytest.mark.parametrize(
    ("url", "token", "file", "said"),
    [
        ("", "secret", "", "--url"),
        ("127.0.0.1:3000", "secret", "", "not an http"),
        ("http://admin:secret@127.0.0.1", "secret", "", "without a login"),
        ("http://127.0.0.1?key=secret", "secret", "", "without a login or a query"),
        ("http://127.0.0.1", "", "", "needs a service-account token"),
        ("http://127.0.0.1", "secret\nX-Other: header", "", "one token"),
        ("http://127.0.0.1", "", "secret", "cannot read"),
        ("http://127.0.0.1", "", "/dev/zero", "one token"),
    ],
)
def test_bad_settings_are_refused_without_their_secrets(monkeypatch, url, token, file, said):
    monkeypatch.setenv("GRAFANA_TOKEN", token)
    with pytest.raises(UserError, match=said) as error:
        access(Settings(grafana=url, grafana_token_file=file))
    assert "secret" not in str(error.value)


def spike(start_daemon, url, token, run):
    daemon = start_daemon(TRAINVITALS_GRAFANA=url, GRAFANA_TOKEN=token)
    rank = Rank(daemon.endpoint, run=run)
    rank.entries[0] = rank.entries[0]._replace(name="<img src=x>.weight", layer="<img src=x>")
    for step in range(1, 41):
        rank.step(step, (3e4 if step == 20 else 3.0, 4.0))
    eventually(lambda: daemon.metric("notifications_total", receiver="grafana", outcome="delivered") == 2)
    rank.close()
    assert token not in daemon.log.read_text()


def test_daemon_posts_what_the_dashboards_ask_for(grafana, start_daemon):
    spike(start_daemon, grafana.url, TOKEN, "job")
    raised, ended = grafana.annotations

    asked = BOARDS["overview"]["annotations"]["list"][-1]["target"]["tags"]
    assert raised["tags"] == [*(tag.replace("${run}", "job") for tag in asked), "grad_spike", "critical"]
    assert raised["time"] == pytest.approx(time.time() * 1000, abs=60_000)
    assert raised["text"].startswith("CRITICAL grad_spike at step 20")
    assert "&lt;img" in raised["text"]
    assert ended["text"] == "RESOLVED grad_spike from step 20 to 20"


@pytest.mark.skipif("TEST_GRAFANA_URL" not in os.environ, reason="give TEST_GRAFANA_URL and GRAFANA_TOKEN")
def test_real_grafana(start_daemon):
    """Give it a server for tests: it moves the dashboards to a folder of its own, and leaves them there."""
    url, token = os.environ["TEST_GRAFANA_URL"].rstrip("/"), os.environ["GRAFANA_TOKEN"]

    def read(path, **parameters):
        return requests.get(
            f"{url}/api/{path}", parameters, headers={"Authorization": f"Bearer {token}"}
        ).json()

    for _ in range(2):
        trainvitals("grafana", "push", "--url", url, "--folder", "trainvitals test")
    for board in BOARDS.values():
        saved = read(f"dashboards/uid/{board['uid']}")
        assert saved["meta"]["folderTitle"] == "trainvitals test"
        assert len(saved["dashboard"]["panels"]) == len(board["panels"])
    run = f"test-{time.time_ns()}"
    spike(start_daemon, url, token, run)
    assert len(read("annotations", tags=f"run:{run}")) == 2
