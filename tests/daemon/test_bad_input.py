import random
import socket
import stat
import urllib.error

import msgspec
import pytest
import zmq

from tests.support.processes import eventually, get, trainvitals
from tests.support.ranks import Rank
from trainvitals.protocol import endpoint, frames


@pytest.fixture
def raw(daemon):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.connect(daemon.endpoint)
        yield dealer


def test_bad_frames_are_counted_and_the_daemon_goes_on(daemon, raw):
    rank = Rank(daemon.endpoint, ring_bytes=0)
    greeting = frames.encode(rank.greeting())
    torn = msgspec.structs.replace(rank.frame(1), records=b"\0" * 24)
    for data in (b"", b"\xc1junk", greeting[:-3], frames.encode(torn), b"\x91" * 100_000):
        raw.send(data)
    raw.send(msgspec.msgpack.encode((frames.VERSION + 1, {"type": "Novel"})))
    raw.send(bytes(frames.MAX_FRAME_BYTES + 1))
    raw.send(greeting)
    raw.send(frames.encode(rank.frame(2)))
    eventually(lambda: daemon.metric("step") == 2)

    counts = {
        reason: daemon.metric("frames_rejected_total", reason=reason)
        for reason in ("malformed", "unknown_version", "oversized")
    }
    assert counts == {"malformed": 5, "unknown_version": 1, "oversized": 1}
    assert get(f"{daemon.url}/healthz") == "ok\n"


def test_mutated_frames_never_harm_another_run(daemon, raw):
    generator = random.Random(0)
    healthy = Rank(daemon.endpoint, run="healthy", launch="f" * 16)
    witness = frames.Witness(0, bytes(16), bytes(16))
    extras = {
        "rates": [frames.Rate(0, 5, 0.1)],
        "clips": [frames.Clip(1.0, 5.0)],
        "logged": {"x": frames.Logged([1.0], 1)},
        "summands": [frames.Summand(1, 0, 1, bytes(16))],
        "late_reads": [frames.LateRead(bytes(4), [witness], False)],
    }
    for round_number in range(1, 41):
        rank = Rank(daemon.endpoint, ring_bytes=0, run=f"fuzz{round_number}")
        raw.send(frames.encode(rank.greeting()))
        for step in range(1, 31):
            data = bytearray(frames.encode(rank.greeting() if step % 10 == 0 else rank.frame(step, **extras)))
            for _ in range(generator.randint(1, 2)):
                data[generator.randrange(len(data))] = generator.randrange(256)
            raw.send(data)
        rank.close()
        healthy.step(round_number)
    eventually(lambda: daemon.metric("step", run="healthy") == 40)

    assert daemon.metric("frames_rejected_total", reason="malformed") > 100
    assert daemon.metric("frames_rejected_total", reason="internal_error") == 0, daemon.log.read_text()
    assert daemon.stop() == 0
    assert [row["grad_norm"] for row in daemon.run("healthy").rows("steps")] == [5] * 40


def test_run_names_stay_inside_the_archive_and_apart(daemon, folder):
    names = ["../escape", "/tmp/escape", "..", ".", "a/b", "a_b", "a\0b", 'q"\n\x1b[2J', "é" * 200, "-rf"]
    for number, name in enumerate(names):
        rank = Rank(daemon.endpoint, run=name, launch=f"{number:016x}")
        rank.step(1)
        rank.close()
    eventually(lambda: get(f"{daemon.url}/metrics").count("\ntrainvitals_step{") == len(names))
    daemon.stop()

    assert len(list(daemon.archive.glob("*/run.json"))) == len(list(folder.rglob("run.json"))) == len(names)
    assert "\x1b" not in daemon.log.read_text()


def test_socket_and_rings_are_private(start_daemon, folder):
    daemon = start_daemon(endpoint=f"ipc://{folder}/new/d.sock")
    Rank(daemon.endpoint).step(1)
    paths = [folder / "new", *(folder / "new").iterdir()]
    assert len(paths) == 4
    assert [stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths] == [0] * 4


def test_private_folder_that_others_can_open_is_refused(folder, monkeypatch):
    monkeypatch.setattr(endpoint, "private_folder", lambda: folder)
    folder.chmod(0o777)
    with pytest.raises(PermissionError, match="only this user"):
        endpoint.prepare_folder(folder / "daemon.sock")


def test_each_refusal_to_start_is_one_line(daemon, folder):
    (folder / "file").write_text("precious")
    usual = {
        "--endpoint": f"ipc://{folder}/other.sock",
        "--archive": folder / "a",
        "--metrics": "127.0.0.1:0",
    }
    with socket.create_server(("127.0.0.1", 0)) as busy:
        cases = [
            ({"--endpoint": daemon.endpoint}, {}, "another daemon"),
            ({"--endpoint": f"ipc://{folder}/file"}, {}, "not a socket"),
            ({"--metrics": f"127.0.0.1:{busy.getsockname()[1]}"}, {}, "already in use"),
            ({"--archive": folder / "file" / "below"}, {}, "cannot write the archive"),
            ({"--config": folder / "absent.toml"}, {}, "absent.toml"),
            ({}, {"TRAINVITALS_INTERVAL": "-3"}, "TRAINVITALS_INTERVAL='-3'"),
        ]
        for flags, variables, cause in cases:
            arguments = [part for pair in (usual | flags).items() for part in pair]
            done = trainvitals("daemon", *arguments, check=False, **variables)
            assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (1, 1, True), (
                done.stderr
            )
    assert (folder / "file").read_text() == "precious"
    assert daemon.status() is not None


def test_broken_archive_shows_in_health_and_alerts_go_on(daemon):
    daemon.archive.rmdir()
    daemon.archive.write_text("")
    Rank(daemon.endpoint).step(1, loss=float("inf"))
    eventually(lambda: daemon.metric("incidents_open", kind="nonfinite", severity="critical"))

    assert daemon.metric("archive_errors_total") > 0
    with pytest.raises(urllib.error.HTTPError, match="503"):
        get(f"{daemon.url}/healthz")
