"""What an HTTP server turns away: foreign sites, and more than its memory should hold."""

import gzip
import json
import re
import socket
from contextlib import ExitStack

import numpy as np
import pytest
from graphs import nodes_of, onnx_model, saved
from servers import HTTP, PATIENCE, connect, eventually, fetch, inference, read_to_end, receive

from td3_serve import Client, UsageError
from td3_serve.server import Server
from td3_serve.server._hosts import HostRule

ROW = inference([[1, 2, 3]])
MIB = 1 << 20


@pytest.fixture(scope="module")
def base(doubler):
    with Server({"p": doubler}, HTTP, allow_host=["Robot.Example:443", "http_replicas"]) as server:
        yield server.urls[0]


def metric(url, name):
    return float(re.search(rf"^{name}\S* (\S+)", fetch(f"{url}/metrics")[1], re.M)[1])


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Host", "localhost:PORT", 200),
        ("Host", "LOCALHOST.:9000", 200),  # as through a tunnel
        ("Host", "[::1]:PORT", 200),
        ("Host", "robot.example", 200),
        ("Host", "http_replicas", 200),
        ("Host", "evil.example:PORT", 403),
        ("Host", "localhost.evil.example", 403),
        ("Host", "127.0.0.1.evil.example", 403),
        ("Host", "localhost@evil.example", 403),
        ("Host", "a.robot.example", 403),
        ("Host", "0.0.0.0:PORT", 403),
        ("Host", "é", 403),
        ("Origin", "http://127.0.0.1:PORT", 200),
        ("Origin", "http://localhost:PORT", 200),
        ("Origin", "https://robot.example", 200),
        ("Origin", "https://evil.example", 403),
        ("Origin", "http://localhost:1", 403),
        ("Origin", "http://localhost:PORT.evil.example", 403),
        ("Origin", "null", 403),
        ("Origin", "", 403),
    ],
)
def test_without_a_token_a_foreign_host_or_origin_is_refused(base, header, value, status):
    headers = {header: value.replace("PORT", base.rpartition(":")[2])}
    for route, body in (("/v2/models/p/infer", ROW), ("/metrics", None), ("/v2/health/live", None)):
        got, answer = fetch(base + route, body, **headers)
        assert got == status
        assert status == 200 or re.search(f"the {header} .* --allow-host", answer["error"])


def test_a_request_that_repeats_an_admitted_one_is_checked_too(base):
    def status(*lines):
        head = ["POST /v2/models/p/infer HTTP/1.1", "Connection: close", "Content-Length: 12"]
        head += ["Inference-Header-Content-Length: 0", *lines, "", ""]
        with connect(base) as connection:
            connection.sendall("\r\n".join(head).encode() + bytes(12))
            return int(read_to_end(connection)[9:12])

    refusals = metric(base, "td3_refusals_total")
    assert [status("Host: localhost") for _ in range(2)] == [200, 200]
    assert status("Host: evil.example") == status("Host: localhost", "Origin: null") == 403
    # From 0.59 on, uvicorn itself refuses a second Host.
    assert status("Host: evil.example", "Host: localhost") in (400, 403)
    assert metric(base, "td3_refusals_total") == refusals + 3


def test_with_a_token_any_name_will_do(doubler):
    with Server(doubler, HTTP, token="secret") as server:
        headers = {"Host": "robot.example", "Origin": "https://app.example"}
        assert fetch(f"{server.urls[0]}/v2", **headers)[0] == 401
        assert fetch(f"{server.urls[0]}/v2", Authorization="Bearer secret", **headers)[0] == 200


def test_beyond_loopback_any_host_will_do_but_no_foreign_origin():
    """Tests do not listen there."""
    rule = HostRule("0.0.0.0", "0.0.0.0", 8000, frozenset(["app.example"]))
    assert rule.objection("robot.lab:8000", None) is None
    assert rule.objection("robot.lab:8000", "https://app.example") is None
    for origin in ("http://evil.example:8000", "http://localhost:8000"):
        assert "Origin" in rule.objection("evil.example:8000", origin)


@pytest.mark.parametrize("name", ["*", "http://robot.example", "a,b", "", None])
def test_what_is_not_one_hosts_name_cannot_be_allowed(doubler, name):
    with pytest.raises(UsageError, match="--allow-host takes one name"):
        Server(doubler, HTTP, allow_host=[name])


@pytest.mark.parametrize(
    ("target", "lines", "status"),
    [
        ("", ["X: " + "x" * 60_000], 200),
        ("", ["X: " + "x" * 70_000], 400),
        ("", ["X: " + "x" * 700] * 100, 400),
        ("", ["X: x"] * 1000, 400),
        ("?" + "x" * 70_000, [], 400),
    ],
    ids=["within", "one long", "many long", "many short", "target"],
)
def test_headers_past_the_limit_are_refused_however_they_arrive(base, target, lines, status):
    head = [f"GET /v2{target} HTTP/1.1", "Host: localhost", "Connection: close", *lines, "", ""]
    with connect(base) as connection:
        connection.sendall("\r\n".join(head).encode())
        answer = read_to_end(connection)
    assert (int(answer[9:12]), b"headers are past the limit" in answer) == (status, status == 400)


def upload(url, *lines):
    connection = connect(url)
    head = ["POST /v2/models/p/infer HTTP/1.1", "Host: localhost", *lines]
    connection.sendall("\r\n".join([*head, "", "{"]).encode())
    return connection


def test_unfinished_uploads_are_capped_together_and_steps_go_on(doubler):
    with Server({"p": doubler}, HTTP, HTTP) as server, ExitStack() as stack:
        first, second = server.urls
        stalled = [
            stack.enter_context(upload(url, f"Content-Length: {16 * MIB}"))
            for url in server.urls * 4
        ]
        eventually(lambda: metric(first, "td3_unfinished_bytes") == 128 * MIB)
        with upload(second, f"Content-Length: {MIB}", "Connection: close") as one_more:
            answer = read_to_end(one_more)
        assert answer.startswith(b"HTTP/1.1 503")
        assert b"limit of 134217728 bytes together" in answer
        with connect(second) as chunked:  # which does not say how much will come
            chunked.sendall(
                b"POST /v2/models/p/infer HTTP/1.1\r\nHost: localhost\r\n"
                b"Transfer-Encoding: chunked\r\n\r\n"
            )
            chunked.sendall(b"20000\r\n" + b" " * 0x20000)
            assert receive(chunked, 12) == b"HTTP/1.1 503"
        assert Client(second, PATIENCE).step([1, 2, 3]).tolist() == [2, 4, 6]

        stalled.pop().close()
        eventually(lambda: metric(first, "td3_unfinished_bytes") == 112 * MIB)
        assert fetch(f"{second}/v2/models/p/infer", json.dumps(ROW).encode() + b" " * MIB)[0] == 200
        stack.close()
        eventually(lambda: metric(first, "td3_unfinished_bytes") == 0)


def test_a_reply_counts_until_the_client_has_taken_it(tmp_path):
    constants = {"repeats": np.int64([1, 1024])}
    model = onnx_model(nodes_of("y = Tile x repeats"), {"x": [1, 1]}, {"y": None}, constants)
    request = inference([[1]] * 4096) | {"parameters": {"binary_data_output": True}}
    body = gzip.compress(json.dumps(request).encode())
    head = "POST /v2/models/p/infer HTTP/1.1\r\nHost: localhost\r\n"
    head += "Connection: close\r\nContent-Encoding: gzip\r\n"
    with Server(saved(model, tmp_path / "p.onnx"), HTTP) as server:
        (url,) = server.urls
        with connect(url) as slow:
            slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, MIB)
            slow.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            eventually(lambda: metric(url, "td3_unfinished_bytes") > 16 * MIB)
            with slow.makefile("rb") as reply:
                assert (np.frombuffer(reply.read()[-16 * MIB :], np.float32) == 1).all()
        eventually(lambda: metric(url, "td3_unfinished_bytes") == 0)
