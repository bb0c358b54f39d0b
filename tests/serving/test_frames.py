"""The frame, spoken on plain sockets as the docs give it."""

import json
import os
import socket
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from programs import output_of
from servers import (
    ACTION,
    CONTRACT,
    ERROR,
    FAULT,
    HEADER,
    HELLO,
    PATIENCE,
    STEP,
    TCP,
    connect,
    eventually,
    frame,
    greet,
    read_frame,
    read_to_end,
)

from td3_serve import Client, PolicyError, Runner
from td3_serve.server import Limits, Server

EXAMPLE = Path(__file__).parents[2] / "examples" / "plain_client.py"


@pytest.fixture(params=["tcp", "unix"])
def url(request, urls):
    return urls[request.param]


@pytest.fixture
def served(policy_file, url):
    with Server(policy_file, url) as server:
        yield server.urls[0]


def test_a_conversation_goes_as_documented(served, policy_file):
    with connect(served) as connection:
        connection.sendall(frame(HELLO, 7, payload=b"{}"))
        kind, sequence, checksum, payload = read_frame(connection)
        contract = json.loads(payload)
        assert (kind, sequence, contract["td3.action_size"]) == (CONTRACT, 7, "1")
        assert contract["td3.checksum"].endswith(f"{checksum:016x}")
        for byte in frame(STEP, 8, checksum, struct.pack("<3f", 1, 0, 2)):
            connection.sendall(bytes([byte]))
        action = Runner(policy_file).step([1, 0, 2]).tobytes()
        assert read_frame(connection) == (ACTION, 8, checksum, action)
        connection.sendall(
            frame(STEP, 9, checksum, struct.pack("<3f", 1, 0, np.nan))
            + frame(STEP, 10, checksum ^ 1, struct.pack("<3f", 1, 0, 2))
        )
        assert read_frame(connection) == (FAULT, 9, checksum, struct.pack("<Ii", 1, 2))
        assert read_frame(connection) == (CONTRACT, 10, checksum, payload)


def test_the_example_client_needs_no_td3(memory_file):
    with Server(memory_file, TCP, token="secret") as server:
        port = server.urls[0].rpartition(":")[2]
        command = sys.executable, "-I", "-S", EXAMPLE, "127.0.0.1", port, 0.5, -1
        printed = output_of(*command, env=os.environ | {"TD3_TOKEN": "secret"})
    assert list(map(float, printed.split())) == Runner(memory_file).step([0.5, -1]).tolist()
    assert sum(bool(line) for line in EXAMPLE.read_text().splitlines()) <= 20


@pytest.mark.parametrize(
    ("greeted", "request_bytes", "words"),
    [
        (False, b"GET / HTTP/1.1\r\n", b"does not speak"),
        (False, frame(HELLO, version=2), b"version 2"),
        (False, frame(STEP, payload=bytes(12)), b"must be a hello"),
        (False, frame(HELLO, payload=b"[]"), b"JSON object"),
        (False, frame(HELLO, payload=b"\xff"), b"JSON object"),
        (False, frame(HELLO, payload=b"[" * 4096), b"JSON object"),
        (False, frame(HELLO, payload=b'{"policy": ["x"]}'), b"no policy"),
        (False, frame(HELLO, payload=bytes(100_000)), b"limit of 4096"),
        (True, frame(ACTION), b"kind 4"),
        (True, HEADER.pack(b"TD3F", 1, STEP, 2**32 - 1, 1, 0), b"past the limit"),
        (True, None, b"has 12 bytes, not 8"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_frame_gets_an_error_and_the_server_goes_on(served, greeted, request_bytes, words):
    with connect(served) as stalled, connect(served) as connection:
        stalled.sendall(frame(HELLO)[:9])
        checksum = greet(connection) if greeted else 0
        connection.sendall(request_bytes or frame(STEP, 1, checksum, bytes(8)))
        kind, _, _, payload = read_frame(connection)
        assert (kind, words in payload, read_to_end(connection)) == (ERROR, True, b"")
        with Client(served, PATIENCE) as client:
            assert client.step([1, 0, 0]).shape == (1,)


def test_damaged_and_truncated_conversations_end_cleanly(served, policy_file):
    with connect(served) as connection:
        step = frame(STEP, 2, greet(connection), struct.pack("<3f", 1, 0, 2))
    whole = frame(HELLO, payload=b'{"policy": "policy"}') + step + frame(7) + step
    places = st.integers(0, len(whole) - 1)

    @settings(max_examples=150)
    @given(st.dictionaries(places, st.integers(0, 255), max_size=3), places)
    def converse(damage, length):
        with connect(served) as connection:
            connection.sendall(bytes(damage.get(i, byte) for i, byte in enumerate(whole[:length])))
            connection.shutdown(socket.SHUT_WR)
            assert read_to_end(connection)[:4] in (b"", b"TD3F")

    converse()
    with Client(served, PATIENCE) as client:
        assert client.step([1, 0, 2]) == Runner(policy_file).step([1, 0, 2])


@pytest.mark.parametrize(
    ("limits", "sent", "words"),
    [(Limits(idle=0.2), b"", b"idle for 0.2 s"), (Limits(stall=1), b"TD", b"under way for 1 s")],
)
def test_a_silent_connection_is_closed(policy_file, url, limits, sent, words):
    with Server(policy_file, url, limits=limits) as server, connect(server.urls[0]) as connection:
        greet(connection)
        connection.sendall(sent)
        assert words in read_to_end(connection)


def test_connections_past_the_limit_are_told_so(policy_file, url):
    def admitted():
        try:
            return Client(served).close() is None
        except PolicyError:
            return False

    with Server(policy_file, url, limits=Limits(connections=2)) as server:
        (served,) = server.urls
        with Client(served, PATIENCE) as first, Client(served):
            with pytest.raises(PolicyError, match="limit of 2 connections"):
                Client(served)
            assert first.step([1, 0, 0]).shape == (1,)
        eventually(admitted)


def test_a_request_to_prepare_gets_no_reply(served):
    with connect(served) as connection:
        checksum = greet(connection)
        connection.sendall(frame(8, 1, checksum) + frame(STEP, 2, checksum, bytes(12)))
        assert read_frame(connection)[:2] == (ACTION, 2)
