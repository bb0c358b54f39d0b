"""The Open Inference Protocol, spoken by its own clients."""

import gzip
import http.client
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from importlib.metadata import version

import numpy as np
import pytest
from graphs import nodes_of, normal, onnx_model, plain_actions, saved
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from programs import output_of
from prometheus_client.parser import text_string_to_metric_families
from servers import HTTP, PATIENCE, connect, eventually, fetch, inference, read_to_end

from td3_serve import Client, Policy, PolicyError, _core
from td3_serve.server import Limits, Server

ROW = [[1, 2, 3]]


@pytest.fixture(scope="module")
def base(doubler, memory_file):
    limits = Limits(batch=1000, body=200_000)
    with Server({"twice": doubler, "memory": memory_file}, HTTP, limits=limits) as server:
        yield server.urls[0]


TRITON = """
import json, sys
import numpy as np
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException

client = InferenceServerClient(sys.argv[1].removeprefix("http://"))
assert client.is_server_live() and client.is_server_ready()
assert client.is_model_ready("memory") and client.is_model_ready("memory", "1")
assert not client.is_model_ready("absent") and not client.is_model_ready("memory", "2")
assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
ports = {port["name"]: port for port in client.get_model_metadata("memory")["inputs"]}

def infer(binary, outputs, compression, **arrays):
    inputs = [InferInput(n, list(a.shape), ports[n]["datatype"]) for n, a in arrays.items()]
    for given, array, is_binary in zip(inputs, arrays.values(), binary):
        given.set_data_from_numpy(array, binary_data=is_binary)
    wanted = outputs and [InferRequestedOutput(name, is_binary) for name, is_binary in outputs]
    result = client.infer(
        "memory", inputs, outputs=wanted, request_id="7", request_compression_algorithm=compression
    )
    assert result.get_response()["id"] == "7"
    return result.as_numpy("actions"), result.as_numpy("state_out")

episodes, results = np.load(sys.argv[2]), []
for manner in [
    ((True, True), None, None),
    ((False, False), [("actions", False), ("state_out", False)], None),
    ((False, True), [("state_out", True), ("actions", False)], "gzip"),
    ((True, False), [("state_out", True), ("actions", True)], "deflate"),
]:
    state = np.zeros((episodes.shape[1], ports["state_in"]["shape"][1]), np.float32)
    for rows in episodes:
        actions, state = infer(*manner, obs=rows, state_in=state)
        results.append(actions.tolist())
try:
    infer((True,), None, None, obs=episodes[0])
except InferenceServerException as error:
    print(json.dumps([results, error.message()]))
"""


def test_tritonclient_works_unchanged(base, memory_file, tmp_path):
    """In a process of its own, since it brings gevent."""
    episodes = normal(5, 9, 2)  # step, robot, element
    np.save(tmp_path / "rows.npy", episodes)
    printed = output_of(sys.executable, "-c", TRITON, base, tmp_path / "rows.npy")
    results, complaint = json.loads(printed)
    expected = np.stack([plain_actions(memory_file, episodes[:, i]) for i in range(9)], axis=1)
    first, *others = np.reshape(results, (4, *expected.shape))
    assert (np.abs(first - expected) <= Policy(memory_file).contract.tolerance).all()
    np.testing.assert_array_equal(others, [first] * 3)
    assert complaint == "the inputs must be 'obs', 'state_in', not 'obs'"


def test_curl_works_unchanged(base, doubler, tmp_path):
    def curl(route, *options):
        return json.loads(output_of("curl", "--noproxy", "*", "-sS", f"{base}{route}", *options))

    assert curl("/v2/models/twice/infer", "-d", json.dumps(inference(ROW) | {"id": 'a"\n'})) == {
        "model_name": "twice",
        "model_version": "1",
        "id": 'a"\n',
        "parameters": {"checksum": Policy(doubler).contract.checksum},
        "outputs": [{"name": "actions", "datatype": "FP32", "shape": [1, 3], "data": [2, 4, 6]}],
    }
    rows = normal(1000, 3)
    text = json.dumps(inference(rows.tolist()), indent=1).replace("\n", "\r\n")
    (tmp_path / "saved.json").write_text(text, "utf-8-sig")
    options = "--data-binary", f"@{tmp_path}/saved.json", "-H", "Transfer-Encoding: chunked"
    answer = curl("/v2/models/twice/versions/1/infer", *options)
    assert answer["outputs"][0]["data"] == (2 * rows).ravel().tolist()
    assert curl("/v2/models") == {"models": ["twice", "memory"]}
    contract = curl("/v2/models/twice/contract")
    assert (contract["action_names"], contract["period"]) == (["hip", "knee", "toe"], 0.02)


def exchange(base, method, route, body=None, headers=()):
    """The response and its body. Unlike `fetch`, it follows no redirection."""
    address = base.removeprefix("http://")
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request(method, route, body, dict(headers))
        response = connection.getresponse()
        return response, response.read()


SERVER = {"name": "td3", "version": version("td3"), "extensions": ["binary_tensor_data"]}
MODEL = {
    "name": "twice",
    "versions": ["1"],
    "platform": "onnx_onnxv1",
    "inputs": [{"name": "obs", "datatype": "FP32", "shape": [-1, 3]}],
    "outputs": [{"name": "actions", "datatype": "FP32", "shape": [-1, 3]}],
}


@pytest.mark.parametrize(
    ("route", "expected"),
    [
        ("/v2/health/live", {"live": True}),
        ("/v2/health/ready", {"live": True, "ready": True}),
        ("/v2", SERVER),
        ("/v2/", SERVER),
        ("/v2/models/twice", MODEL),
        ("/v2/models/twice/versions/1", MODEL),
        ("/v2/models/twice/ready", {"name": "twice", "ready": True}),
        ("/v2/models/twice/versions/1/ready", {"name": "twice", "ready": True}),
    ],
)
def test_the_routes_answer_as_the_specification_says(base, route, expected):
    response, body = exchange(base, "GET", route)
    assert (response.status, response.getheader("Content-Type")) == (200, "application/json")
    assert json.loads(body) == expected


RAW = {"Inference-Header-Content-Length": "0"}


def test_a_raw_request_is_one_row_and_gets_binary_outputs(base):
    route = "/v2/models/twice/infer"
    for row in normal(3, 3):  # the later ones repeat the first
        response, body = exchange(base, "POST", route, row.tobytes(), RAW)
        split = int(response.getheader("Inference-Header-Content-Length"))
        (output,) = json.loads(body[:split])["outputs"]
        assert (output["shape"], output["parameters"]) == ([1, 3], {"binary_data_size": 12})
        assert body[split:] == (2 * row).tobytes()
    status, answer = fetch(f"{base}/v2/models/memory/infer", bytes(8), **RAW)
    assert (status, answer) == (400, {"error": "the inputs must be 'obs', 'state_in', not 'obs'"})


def binary(size, tail):
    text = json.dumps(inference(ROW, data=None, parameters={"binary_data_size": size})).encode()
    return text + tail, {"Inference-Header-Content-Length": str(len(text))}


@pytest.mark.parametrize(
    ("sent", "status", "words"),
    [
        (b"", 400, "not an inference request"),
        (b"\xff", 400, "not an inference request"),
        (b"[" * 10_000, 400, "not an inference request"),
        (json.dumps(inference(ROW)).encode()[:-5], 400, "comma"),
        (b'{"id": NaN, "inputs": [{"data": [1]}]}', 400, "outside any data"),
        ([], 400, "an object with 'inputs'"),
        ({"inputs": []}, 400, "must be 'obs', not none"),
        ({"inputs": inference(ROW)["inputs"] * 2}, 400, "given twice"),
        (inference(ROW, "x"), 400, "must be 'obs', not 'x'"),
        (inference([[1, 2]]), 400, "shape [1, 2], not [1, 3]"),
        (inference(ROW, shape=[3]), 400, "also for one row"),
        (inference(ROW, shape=[-1, 3]), 400, "shape must be"),
        (inference(ROW, datatype="BYTES"), 400, "must be FP32"),
        (inference(ROW) | {"parameters": {"sequence_start": 1}}, 400, "true or false"),
        (inference([[1, 2, 1e300]], datatype="FP64"), 422, "observation 2"),
        (inference(ROW, data=[1, 2]), 400, "shape [2], which is not"),
        (inference(ROW * 2, data=[[1, 2], [3, 4], [5, 6]]), 400, "shape [3, 2], which is not"),
        (inference(ROW * 2, data=[[1, 2, 3, 4], [5, 6]]), 400, "differ in length"),
        (inference(ROW, data=[1, None, 3]), 400, "'null'"),
        (inference(ROW, data=[1, "2", True]), 400, "not a number"),
        (inference(ROW, data=3), 400, "list of numbers"),
        (inference(ROW) | {"outputs": [{"name": "y"}]}, 400, "no output 'y'"),
        (inference(ROW) | {"parameters": {"checksum": "old"}}, 409, "checksum is"),
        (inference(ROW) | {"id": "x" * 20_000}, 400, "limit of 16384"),
        (inference([*ROW, [1, float("nan"), 3]]), 422, "row 1, observation 1 ('leg.knee')"),
        (inference([[1, 2, 1e39]]), 422, "observation 2"),
        (inference([[3e38, 0, 0]]), 422, "for action 0 ('hip')"),
        (inference(ROW * 1001), 413, "limit of 1000"),
        (b" " * 200_001, 413, "limit of 200000"),
        ((gzip.compress(bytes(10**7)), {"Content-Encoding": "gzip"}), 413, "limit of 200000"),
        ((gzip.compress(b"{}")[:-9], {"Content-Encoding": "gzip"}), 400, "cut short"),
        ((b"{}", {"Content-Encoding": "br"}), 415, "gzip or deflate"),
        ((b"{}", {"Inference-Header-Content-Length": "3"}), 400, "within the body"),
        (binary(12, bytes(11)), 400, "not the 12 bytes"),
        (binary(8, bytes(8)), 400, "not the 12 bytes"),
        (binary(12, bytes(16)), 400, "belong to no input"),
        ((bytes(24), RAW), 400, "shape [1, 6], not [1, 3]"),
        ((bytes(13), RAW), 400, "which 13 bytes are not"),
        ((b"", RAW), 400, "shape [1, 0], not [1, 3]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_explained_and_the_server_goes_on(base, sent, status, words):
    body, headers = sent if isinstance(sent, tuple) else (sent, {})
    got, answer = fetch(f"{base}/v2/models/twice/infer", body, Connection="keep-alive", **headers)
    assert (got, words in answer["error"]) == (status, True), answer
    assert fetch(f"{base}/v2/models/twice/infer", inference(ROW))[0] == 200


@pytest.mark.parametrize(
    ("route", "status", "allowed"),
    [
        ("/v1", 404, None),
        ("/v2/models/x", 404, None),
        ("/v2/models/twice/", 404, None),
        ("/v2/models/twice/versions/2", 404, None),
        ("/v2/models/twice/infer", 405, "POST"),
    ],
)
def test_errors_beside_inference_are_json_too(base, route, status, allowed):
    response, body = exchange(base, "GET", route)
    assert (response.status, response.getheader("Allow")) == (status, allowed)
    assert list(json.loads(body)) == ["error"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("data"), inner),
    max_leaves=5,
)


@settings(max_examples=200)
@given(st.sampled_from(["name", "shape", "datatype", "data", "parameters", "id", "outputs"]), JSON)
def test_no_value_in_any_field_breaks_the_server(base, key, value):
    for document in (inference(ROW) | {key: value}, inference(ROW, **{key: value})):
        assert fetch(f"{base}/v2/models/twice/infer", document)[0] in (200, 400, 413, 422)


@given(arrays(np.float32, array_shapes(max_dims=3), elements={"allow_nan": False}), st.text())
def test_tensors_are_read_and_written_as_pythons_json_would(values, text):
    document = {text + '"data":[1]': "data", "data": values.clip(-3e38, 3e38).tolist()}
    rest, (tensor,) = _core.lift_tensors(json.dumps(document, indent=1).encode(), 1 << 20)
    assert json.loads(rest, parse_constant=lambda _: tensor.tolist()) == document
    assert json.loads(_core.write_numbers(tensor), parse_int=float) == tensor.ravel().tolist()


@pytest.mark.parametrize(
    "sent",
    [
        b"TD3F\x01\x00\x01\x00" + bytes(16),
        b"GET /v2 HTTP/1.1\r\nHost: localhost\r\nX: " + b"x" * 100_000,
        b"POST /v2/models/twice/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: -1\r\n\r\n",
        b"POST /v2/models/twice/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{",
        b"GET /v2 HTTP/1.1\r\nHost: localhost\r\n\r\n" * 100,
    ],
    ids=["frame", "long header", "length", "cut short", "long pipeline"],
)
def test_what_is_not_a_whole_request_gets_no_success(base, sent, caplog):
    with connect(base) as connection:
        with suppress(OSError):  # it may have been cut off by now
            connection.sendall(sent)
            if sent.endswith(b"{"):
                connection.shutdown(socket.SHUT_WR)
        assert read_to_end(connection)[:12] in (b"", b"HTTP/1.1 400")
    assert fetch(f"{base}/v2/health/live") == (200, {"live": True})
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


def test_stalled_connections_are_limited_and_cut_off(doubler):
    with Server(doubler, HTTP, limits=Limits(connections=3, stall=2)) as server:
        (url,) = server.urls
        head = b"POST /v2/models/imported/infer HTTP/1.1\r\nHost: localhost\r\n"
        head += b"Content-Length: 9\r\n\r\n"
        stalled = [connect(url) for _ in range(3)]
        for connection, sent in zip(stalled, (b"", head[:20], head + b"{"), strict=True):
            connection.sendall(sent)
        with connect(url) as one_more:
            head, _, body = read_to_end(one_more).partition(b"\r\n\r\n")
            assert b"Content-Type: application/json" in head.split(b"\r\n")
            assert "limit of 3 connections" in json.loads(body)["error"]
        for connection in stalled:
            with connection:
                assert read_to_end(connection) == b""
        eventually(lambda: fetch(f"{url}/v2/health/live")[0] == 200)


def test_metrics_cover_every_transport(served_file, summers, urls):
    name = 'a "b" \\ c'
    with Server({name: served_file}, *urls.values()) as server:
        clients = [Client(url, PATIENCE, "hold") for url in server.urls]
        for steps, client in enumerate(clients, 1):
            for _ in range(steps + 2):
                client.step([1.5e38, 0, 0])  # the third sum overflows
        served_file.write_bytes(b"")
        with pytest.raises(PolicyError):
            server.reload()
        served_file.write_bytes(summers[2].read_bytes())
        server.reload()
        with pytest.raises(PolicyError):
            Client(server.urls[1], policy="absent")
        families = text_string_to_metric_families(fetch(f"{server.urls[2]}/metrics")[1])
        samples = [sample for family in families for sample in family.samples]

    def value(metric, **labels):
        (found,) = (
            s.value for s in samples if s.name == metric and labels.items() <= s.labels.items()
        )
        return found

    for faults, transport in enumerate(urls, 1):
        by = {"policy": name, "transport": transport}
        assert value("td3_requests_total", **by) == faults + 2
        assert value("td3_faults_total", **by, fault="non_finite_action") == faults
        assert value("td3_request_duration_seconds_bucket", **by, le="+Inf") == faults + 2
        assert value("td3_request_duration_seconds_sum", **by) > 0
        assert value("td3_connections", transport=transport) >= 1
    assert value("td3_policy_info", checksum=Policy(summers[2]).contract.checksum) == 1
    assert [value("td3_reloads_total", result=result) for result in ("changed", "failed")] == [1, 1]
    assert value("td3_refusals_total", transport="tcp") == 1


def test_a_back_end_that_fails_is_a_fault_on_every_transport(url, tmp_path, caplog):
    nodes = nodes_of(("i = Cast x", {"to": 7}), "y = Gather table i")
    model = onnx_model(nodes, {"x": [1, 1]}, {"y": None}, {"table": np.float32([4, 5])})
    with Server(Policy(saved(model, tmp_path / "p.onnx"), "onnxruntime"), url) as server:
        client = Client(server.urls[0], PATIENCE, "hold")
        assert client.step([1]).tolist() == client.step([9]).tolist() == [5]
        assert client.status.fault.name == "backend_failed"
        assert client.step([0]).tolist() == [4]
    assert "the back end of 'p' failed" in caplog.text


def test_an_offer_of_http2_is_declined_without_losing_the_body(base):
    route, body = f"{base}/v2/models/twice/infer", json.dumps(inference(ROW))
    twice = output_of("curl", "--silent", "--noproxy", "*", "--http2", "--data", body, route, route)
    assert twice.count('"data": [2,4,6]') == 2
    with connect(base) as connection:
        connection.sendall(b"CONNECT h:1 HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert read_to_end(connection).startswith(b"HTTP/1.1 400")


def test_closing_answers_a_request_that_has_begun_and_quietly_ends_a_stalled_one(
    doubler, caplog, monkeypatch
):
    monkeypatch.setattr("td3_serve.server._http.connection.GRACE_SECONDS", 2)
    body = json.dumps(inference(ROW)).encode()
    sent = (
        b"POST /v2/models/p/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"
        % (len(body), body)
    )
    server = Server({"p": doubler}, HTTP)
    with connect(server.urls[0]) as early, connect(server.urls[0]) as stalled:
        early.sendall(sent[:20])
        stalled.sendall(sent[:-5])
        with connect(server.urls[0]) as idle, ThreadPoolExecutor(1) as pool:
            assert fetch(f"{server.urls[0]}/v2/health/live")[0] == 200
            pool.submit(server.close)
            assert read_to_end(idle) == b""
            early.sendall(sent[20:])
            assert b'"data": [2,4,6]' in read_to_end(early)
            assert read_to_end(stalled) == b""
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_refusal_is_not_a_missed_deadline(doubler):
    server = Server(doubler, HTTP, limits=Limits(body=100))
    with server, Client(server.urls[0], PATIENCE, "hold") as client:
        client.step(ROW[0])
        assert client.status.fault == _core.Fault.backend_failed
