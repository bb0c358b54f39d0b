"""Warnings, sequence flags and datatypes in requests over HTTP."""

import http.client
import json
import re
from contextlib import closing

import numpy as np
import pytest
from servers import HTTP, PATIENCE, TCP, fetch, inference

from td3_serve import Client, Policy
from td3_serve.server import Server

TYPES = {"FP16": "<f2", "FP32": "<f4", "FP64": "<f8", "INT32": "<i4", "INT64": "<i8", "UINT8": "u1"}


@pytest.fixture(scope="module")
def base(summers):
    with Server({"p": summers[1]}, HTTP) as server:
        yield server.urls[0]


def ask(url, inputs, datatype="FP32", is_binary=True, label="a", **parameters):
    """The status, the JSON, and the actions."""
    entries, tail = [], b""
    for name, rows in inputs.items():
        array = np.array(rows, TYPES[datatype])
        size = {"parameters": {"binary_data_size": array.nbytes}}
        entries.append({"name": name, "datatype": datatype, "shape": array.shape})
        entries[-1] |= size if is_binary else {"data": rows}
        tail += array.tobytes() * is_binary
    parameters["binary_data_output"] = True
    text = json.dumps({"id": label, "inputs": entries, "parameters": parameters}).encode()
    address, headers = url.removeprefix("http://"), {"Inference-Header-Content-Length": len(text)}
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("POST", "/v2/models/p/infer", text + tail, headers)
        response = connection.getresponse()
        body = response.read()
    split = int(response.getheader("Inference-Header-Content-Length", len(body)))
    return response.status, json.loads(body[:split]), np.frombuffer(body[split:], "<f4").tolist()


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("datatype", TYPES)
def test_any_type_of_number_is_converted(base, datatype, is_binary):
    for first in (1, 7):  # the second request repeats the first one's form
        inputs = {"obs": [[first, 2, 3]], "state_in": [[10, 20, 30]]}
        status, answer, numbers = ask(base, inputs, datatype, is_binary)
        assert (status, numbers[:3]) == (200, [10 + first, 22, 33])
        assert answer["outputs"][0]["datatype"] == "FP32"


def test_a_double_that_no_float_holds_is_a_fault(base):
    status, answer, _ = ask(base, {"obs": [[0, 1e300, 0]], "state_in": [[0, 0, 0]]}, "FP64")
    assert (status, answer["fault"], answer["element"]) == (422, "non_finite_observation", 1)


@pytest.mark.parametrize("rows", [1, 6])
def test_sequence_start_empties_the_memory(base, rows):
    obs, old = {"obs": [[1, 2, 3]] * rows}, {"state_in": [[10, 20, 30]] * rows}
    for inputs in (obs | old, obs | old, obs):
        assert ask(base, inputs, sequence_id=7, sequence_start=True)[2] == [1, 2, 3] * 2 * rows
    flags = {"sequence_id": 7, "sequence_start": False, "sequence_end": True}
    assert ask(base, obs | old, **flags)[2] == [11, 22, 33] * 2 * rows
    status, answer, _ = ask(base, obs, **flags)
    assert (status, "keeps no sequence's state" in answer["error"]) == (400, True)


def test_an_input_out_of_range_is_a_warning_in_the_reply_and_the_metrics(policy_file):
    contract = Policy(policy_file).contract
    usual = ((contract.observation_low + contract.observation_high) / 2).tolist()
    high, low = [usual[0], usual[1], 1e6], [-1e6, usual[1], usual[2]]
    warning = {"checksum": contract.checksum, "warning": "observation_out_of_range"}
    warning["observation_outside_space"] = True
    with Server({"p": policy_file}, HTTP, TCP) as server:
        url = server.urls[0]
        for label, rows, place in [
            ("first", [high], (0, 2)),
            ("repeated", [usual], None),
            ("again", [low], (0, 0)),
            ("few", [usual, high], (1, 2)),
            ("many", [usual] * 50 + [low, high], (50, 0)),
            ("clean", [usual] * 50, None),
        ]:
            status, answer, _ = ask(url, {"obs": rows}, label=label)
            expected = {"checksum": contract.checksum}
            if place:
                expected = warning | {"row": place[0], "element": place[1]}
            assert (status, answer["id"], answer["parameters"]) == (200, label, expected)
        answer = fetch(f"{url}/v2/models/p/infer", inference([high]))[1]
        assert answer["parameters"] == warning | {"row": 0, "element": 2}
        with Client(server.urls[1], PATIENCE) as client:
            for row in (high, usual, low):
                client.step(row)
        counts = re.findall(
            r'^td3_warnings_total.*transport="(\w+)".* (\S+)$', fetch(f"{url}/metrics")[1], re.M
        )
    assert counts == [("http", "5.0")] * 2 + [("tcp", "2.0")] * 2


def test_an_input_outside_the_space_is_told_from_one_that_is_only_unusual(tank_file):
    unusual, impossible = [400, 330, 1e5], [400, 330, -999]
    with Server({"p": tank_file}, HTTP, TCP) as server:
        url = server.urls[0]
        for rows, expected in [
            ([unusual], (0, 0, None)),
            ([impossible], (0, 2, True)),
            ([unusual], (0, 0, None)),
            ([unusual, impossible], (1, 2, True)),
        ]:
            found = ask(url, {"obs": rows})[1]["parameters"]
            assert (
                found["row"],
                found["element"],
                found.get("observation_outside_space"),
            ) == expected
        for address in server.urls:
            with Client(address, PATIENCE) as client:
                for row, bits in ((unusual, 2), (impossible, 10)):
                    client.step(row)
                    assert client.status.warnings == bits
        counts = re.findall(
            r'^td3_warnings_total.*"(\w+)"} (\S+)$', fetch(f"{url}/metrics")[1], re.M
        )
    assert [count for name, count in counts if name == "observation_outside_space"] == [
        "3.0",
        "1.0",
    ]
