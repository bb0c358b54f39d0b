"""A binary request that repeats an earlier one gets the answer that a fresh server gives."""

import json
import socket

import numpy as np
import pytest
from servers import HTTP, connect, read_to_end

from td3_serve.server import Server
from td3_serve.server._http import reading

TOKEN = "Authorization: Bearer secret"


def request(values, label="a", inputs=("obs", "state_in"), header=TOKEN, **more):
    entry = {"datatype": "FP32", "shape": [1, 3], "parameters": {"binary_data_size": 12}}
    document = {"inputs": [{"name": name, **entry} for name in inputs]}
    document |= {"parameters": {"binary_data_output": True}} | more
    text = json.dumps({"id": label} | document if label else document).encode()
    body = text + np.float32(values).tobytes()
    lines = [
        "POST /v2/models/walk/infer HTTP/1.1",
        *("Host: localhost", "Connection: close", header),
        f"Inference-Header-Content-Length: {len(text)}",
        f"Content-Length: {len(body)}",
    ]
    return "\r\n".join([*lines, "", ""]).encode() + body


def ask(server, sent):
    with connect(server.urls[0]) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(sent)
        return read_to_end(connection)


FIRST, SECOND = [1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 20, 30]
SWAPPED = {"inputs": ("state_in", "obs")}
BACKWARDS = {"outputs": [{"name": "state_out"}, {"name": "actions"}]}
ONE = {"outputs": [{"name": "actions"}]}


@pytest.mark.parametrize(
    ("first", "second", "status", "is_read"),
    [
        (request(FIRST), request(SECOND, "longer-id"), 200, False),
        (request(FIRST, None), request(SECOND, None), 200, False),
        (request(FIRST), request(SECOND, None), 200, True),
        (request(FIRST), request(SECOND, 'say "a"'), 200, True),
        (request(FIRST, **SWAPPED), request(SECOND, **SWAPPED), 200, True),
        (request(FIRST, **BACKWARDS), request(SECOND, **BACKWARDS), 200, True),
        (request(FIRST, **ONE), request(SECOND, **ONE), 200, True),
        (request(FIRST, parameters={}), request(SECOND, parameters={}), 200, True),
        (request(FIRST), request([*SECOND, 0]), 400, True),
        (request(FIRST), request([np.nan, *SECOND[1:]]), 422, True),
        (request(FIRST), request(SECOND, header="Authorization: Bearer guess"), 401, False),
    ],
    ids=range(11),
)
def test_a_second_request_is_answered_as_a_first_one(
    summers, monkeypatch, first, second, status, is_read
):
    with Server({"walk": summers[2]}, HTTP, token="secret") as server:
        expected = ask(server, second)
    assert expected.startswith(b"HTTP/1.1 %d" % status)
    with Server({"walk": summers[2]}, HTTP, token="secret") as server:
        assert ask(server, first).startswith(b"HTTP/1.1 200")
        reads, read = [], reading.read
        monkeypatch.setattr(reading, "read", lambda *given: reads.append(1) or read(*given))
        assert ask(server, second) == expected
    assert bool(reads) == is_read


def test_a_reload_ends_what_was_learnt(served_file, summers):
    with Server(served_file, HTTP) as server:
        for gain, path in summers.items():
            served_file.write_bytes(path.read_bytes())
            server.reload()
            for _ in range(2):
                action = np.frombuffer(ask(server, request(FIRST))[-24:-12], np.float32)
                assert action.tolist() == [gain + 4, 2 * gain + 5, 3 * gain + 6]
