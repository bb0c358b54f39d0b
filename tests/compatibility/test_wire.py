"""What other programs parse: the frame, the routes, the metrics and the commands' JSON."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from programs import td3
from servers import HTTP, TCP, connect, fetch, inference, receive

from td3_serve import Policy
from td3_serve.server import Server

FILES = Path(__file__).with_name("version1")
EXPECTED = json.loads((FILES / "expected.json").read_text())
OBSERVATION, ACTION, STATE = EXPECTED["observations"][0], EXPECTED["best"][0], [0.0] * 5


@pytest.fixture(scope="module")
def server():
    with Server(FILES / "policy.onnx", TCP, HTTP) as started:
        yield started


def test_the_frame_byte_for_byte(server):
    checksum = bytes.fromhex(Policy(FILES / "policy.onnx").contract.checksum[6:])[::-1]
    with connect(server.urls[0]) as connection:
        connection.sendall(b"TD3F\1\0\1\0\2\0\0\0\7\0\0\0" + bytes(8) + b"{}")
        header = receive(connection, 24)
        assert header[:8] + header[12:] == b"TD3F\1\0\2\0\7\0\0\0" + checksum
        contract = json.loads(receive(connection, int.from_bytes(header[8:12], "little")))
        sizes = [contract[f"td3.{part}_size"] for part in ("observation", "state", "action")]
        assert sizes == ["3", "5", "1"]

        step = b"TD3F\1\0\3\0\x20\0\0\0\x08\0\0\0" + checksum
        connection.sendall(step + np.array(OBSERVATION + STATE, "<f4").tobytes())
        assert receive(connection, 24) == b"TD3F\1\0\4\0\x18\0\0\0\x08\0\0\0" + checksum
        assert np.frombuffer(receive(connection, 24), "<f4")[:1] == pytest.approx(ACTION, abs=1e-5)

        connection.sendall(step + np.array([0, 0, np.nan, *STATE], "<f4").tobytes())
        fault = b"TD3F\1\0\5\0\x08\0\0\0\x08\0\0\0" + checksum + b"\1\0\0\0\2\0\0\0"
        assert receive(connection, 32) == fault

        connection.sendall(b"TD3F\2\0" + step[6:])
        assert receive(connection, 8) == b"TD3F\1\0\6\0"


@pytest.mark.parametrize("model", ["/v2/models/policy", "/v2/models/policy/versions/1"])
def test_the_routes(server, model):
    keys = {
        "/v2": "name version extensions",
        "/v2/health/live": "",
        "/v2/health/ready": "",
        "/v2/models": "models",
        model: "name versions platform inputs outputs",
        f"{model}/ready": "",
        f"{model}/contract": "checksum metadata observation_names action_names period",
    }
    for route, names in keys.items():
        status, body = fetch(server.urls[1] + route)
        assert (status, set(names.split()) - set(body)) == (200, set()), route

    inputs = inference([OBSERVATION])["inputs"] + inference([STATE], "state_in")["inputs"]
    status, body = fetch(f"{server.urls[1]}{model}/infer", {"inputs": inputs})
    assert (status, body["model_name"], "checksum" in body["parameters"]) == (200, "policy", True)
    assert [output["name"] for output in body["outputs"]] == ["actions", "state_out"]
    assert body["outputs"][0]["data"] == pytest.approx(ACTION, abs=1e-5)

    metrics = re.findall(r"^# TYPE td3_(\w+)", fetch(f"{server.urls[1]}/metrics")[1], re.M)
    names = """requests_total faults_total request_duration_seconds policy_info reloads_total
        connections refusals_total warnings_total unfinished_bytes"""
    assert set(names.split()) <= set(metrics)


KEYS = {
    "inspect policy.onnx": """path backend instruction_set fallback_reason float16_tolerance
        check_error layers contract.sealed contract.format_version contract.checksum
        contract.observation_size contract.action_size contract.state_size contract.extras
        contract.observation_names contract.observation_terms contract.observation_low
        contract.observation_high contract.action_names contract.action_low contract.action_high
        contract.safe_action contract.period contract.check_vectors contract.tolerance
        contract.source""",
    "replay policy.onnx steps.td3rec": """rows matched_by ranges has_memory episode_columns
        compared_actions largest_difference findings""",
    "bench policy.onnx --steps 10": """backend device instruction_set float16_tolerance processor
        steps speedup td3.median_us td3.p99_us td3.max_us onnxruntime.median_us""",
    "eval policy.onnx --episodes 1": """mean_return std_return returns lengths capped max_steps env
        seed device backend""",
}


@pytest.mark.parametrize("command", KEYS)
def test_the_keys_of_a_commands_json(command):
    report = json.loads(td3(*command.split(), "--json", cwd=FILES).stdout)
    inner = {f"{key}.{k}" for key, part in report.items() if isinstance(part, dict) for k in part}
    assert set(KEYS[command].split()) - {*report, *inner} == set()
