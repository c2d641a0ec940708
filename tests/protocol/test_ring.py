import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainvitals.protocol.ring import Activity, RingReader, RingWriter


@given(st.lists(st.lists(st.binary(min_size=1, max_size=100), max_size=30), max_size=6))
def test_reader_gets_the_newest_records_in_order_and_none_twice(bursts):
    with tempfile.TemporaryDirectory() as folder:
        writer = RingWriter(Path(folder, "ring"), 512)
        reader = RingReader(writer.path)
        for burst in bursts:
            assert all(map(writer.append, burst))
            fitting = [
                at for at in range(len(burst) + 1) if sum(16 + len(item) for item in burst[at:]) <= 512
            ]
            assert list(reader.read()) == burst[fitting[0] :]
        reader.close()
        writer.close()


def test_damaged_record_is_never_returned(folder):
    writer = RingWriter(folder / "ring", 4096)
    writer.append(b"first")
    writer.append(b"second")
    with writer.path.open("r+b") as file:
        file.seek(writer.path.read_bytes().index(b"second"))
        file.write(b"X")
    assert list(RingReader(writer.path).read()) == [b"first"]


def test_both_sides_survive_truncation(folder):
    writer = RingWriter(folder / "ring", 4096)
    reader = RingReader(writer.path)
    writer.append(b"lost")
    os.truncate(writer.path, 0)
    assert list(reader.read()) == []
    writer.append(b"after")
    assert b"lost" not in list(reader.read())


def test_header_shows_progress_and_whether_the_writer_lives(folder):
    writer = RingWriter(folder / "ring", 4096)
    reader = RingReader(writer.path)
    writer.mark(activity := Activity(12, "backward", True, False, True, 7))
    assert (reader.activity, reader.writer_is_alive()) == (activity, True)
    writer.close()
    assert not reader.writer_is_alive()


def test_only_regular_ring_files_open(folder):
    RingWriter(folder / "ring", 4096)
    (folder / "link").symlink_to(folder / "ring")
    (folder / "text").write_text("x" * 9000)
    os.mkfifo(folder / "pipe")
    for name in ("link", "text", "pipe"):
        with pytest.raises(OSError, match=r"ring|symbolic"):
            RingReader(folder / name)
