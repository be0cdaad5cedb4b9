"""A worker that sends nonsense ends the run as a failed host, whatever the nonsense is."""

import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import HostError
from runner.hosts import protections
from runner.hosts.client import Client
from runner.hosts.link import Link
from runner.hosts.streams import SocketStream
from runner.worker.frames import Unpacker, pack

GOOD = {"exit_code": 0, "signal": None, "timed_out": False, "sizes": [0, 0], "split": 0, "changed": []}


def run_against(data):
    ours, theirs = socket.socketpair()
    link = Link(SocketStream(ours))
    with ours, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        return Client(link).run("true", 1, 100, None, None)


def test_a_sound_answer_is_taken():
    assert run_against(pack({"event": "output", "stream": 0}, b"hi") + pack(GOOD)).stdout == "hi"


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"plain text, and not a frame",
        pack(GOOD)[:-3],
        struct.pack(">II", 2, 0) + b"[]",
        struct.pack(">II", 50_000, 0) + b"[" * 50_000,
        pack({}),
        pack({"event": ["x"]}),
        pack({"event": "output", "stream": 7}, b"x"),
        pack(GOOD, b"x" * 101),
        pack({**GOOD, "exit_code": "0"}),
        pack({**GOOD, "exit_code": None}),
        pack({**GOOD, "changed": [["a", 0o104755, 1]]}),
        *(pack({**GOOD, "changed": [[path, 0o100644, 1]]}) for path in ("../x", "/x", "a//b", "a\0", "\ud800", 7)),
    ],
    ids=lambda data: repr(data[-30:]),
)
def test_nonsense_is_a_host_error(data):
    with pytest.raises(HostError):
        run_against(data)


def test_a_fact_that_is_not_reported_is_not_a_protection():
    assert protections.missing({}).keys() == {"filesystem", "network", "processes"}


@given(st.lists(st.tuples(st.dictionaries(st.text(), st.integers() | st.text()), st.binary())), st.integers(1, 50))
def test_frames_survive_any_cutting(frames, size):
    data, unpacker, received = b"".join(pack(*frame) for frame in frames), Unpacker(), []
    for at in range(0, len(data), size):
        unpacker.feed(data[at : at + size])
        received += iter(unpacker.next, None)
    assert received == frames
