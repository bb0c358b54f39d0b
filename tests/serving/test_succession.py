"""Which other policy a client follows, after a restart or a reload of its server."""

import numpy as np
import onnx
import pytest
from graphs import imported, nodes_of, onnx_model, saved
from servers import PATIENCE, TCP

from td3_serve import Client, Fault, Policy, PolicyError, StepError, _core
from td3_serve.server import Server

NAMED = 'action.names = ["a", "b"]'


def scaling(path, gain, spec=None, **entries):
    """A file whose action is gain * obs. `entries` replace those of its contract."""
    model = onnx_model(
        nodes_of("y = Mul x g"), {"x": [1, 2]}, {"y": None}, {"g": np.float32([gain])}
    )
    source = saved(model, path.with_suffix(".bare"))
    model = onnx.load(imported(source, path, **({"spec": spec} if spec else {})).path)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    metadata |= {f"td3.{key.replace('__', '.')}": value for key, value in entries.items()}
    metadata["td3.checksum"] = _core.checksum(
        _core.canonical_form(model.SerializeToString()), metadata
    )
    onnx.helper.set_model_props(model, metadata)
    return saved(model, path)


def bounds(low, high):
    return {"action_low": str(low), "action_high": str(high)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("succession")
    swapped, arm = 'action.names = ["b", "a"]', {"source__env": "Arm-v0"}
    recipes = {
        "unnamed": (1, None, {}),
        "other unnamed": (2, None, {}),
        "arm": (1, None, arm),
        "retrained arm": (2, None, arm),
        "other arm": (2, None, arm | {"source__env_kwargs": '{"joints": 2}'}),
        "drone": (2, None, {"source__env": "Drone-v0"}),
        "bounded": (1, NAMED, bounds([-900, -800], [900, 800])),
        "same bounds": (2, NAMED, bounds([-900, -800], [900, 800])),
        "narrower": (2, NAMED, bounds([-700, -700], [700, 700])),
        "wider below": (2, NAMED, bounds([-900, -801], [900, 800])),
        "unbounded": (2, NAMED, {}),
        "same by name": (2, swapped, bounds([-800, -900], [800, 900])),
        "wider by name": (2, swapped, bounds([-900, -800], [900, 800])),
    }
    found = {
        name: scaling(folder / f"{name}.onnx", gain, spec, **entries)
        for name, (gain, spec, entries) in recipes.items()
    }
    return found | {"bare": folder / "unnamed.bare", "other bare": folder / "other unnamed.bare"}


def restarted(files, url, first, second, fallback="raise"):
    """A client that has stepped on the first policy, and a server that has the second."""
    with Server({"p": files[first]}, url) as server:
        client = Client(url := server.urls[0], PATIENCE, fallback)
        assert client.step([1, 1]).tolist() == [1, 1]
    return client, Server({"p": files[second]}, url)


@pytest.mark.parametrize(
    ("first", "second"), [("unnamed", "other unnamed"), ("bounded", "unbounded")]
)
def test_a_restart_with_an_unrelated_or_wider_policy_is_a_fault(files, url, first, second):
    client, server = restarted(files, url, first, second, "hold")
    with server:
        for _ in range(2):
            assert client.step([5, 5]).tolist() == [1, 1]
            assert client.status.fault == Fault.backend_failed
        assert Client(server.urls[0], PATIENCE).step([5, 5]).tolist() == [10, 10]
    with Server({"p": files[first]}, *server.urls):
        assert client.step([5, 5]).tolist() == [5, 5]


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("bare", "other bare", "neither names nor an env"),
        ("arm", "drone", "its env is 'Drone-v0', not 'Arm-v0'"),
        ("arm", "other arm", "its env_kwargs"),
        ("arm", "other unnamed", "its env is None"),
        ("bounded", "wider below", "action 'b' goes from -801.0 to 800.0, not from -800.0"),
        ("bounded", "wider by name", "action 'b' goes from -900.0"),
    ],
)
def test_the_fault_says_why(files, first, second, words):
    client, server = restarted(files, TCP, first, second)
    with server, pytest.raises(StepError, match=words):
        client.step([1, 1])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("arm", "retrained arm"),
        *(("bounded", n) for n in ("same bounds", "narrower", "same by name")),
    ],
)
def test_a_restart_with_a_policy_for_the_same_machine_is_followed(files, first, second):
    client, server = restarted(files, TCP, first, second)
    with server:
        assert client.step([1, 1]).tolist() == [2, 2]


def test_a_reload_vouches_for_a_policy_without_names(files, url, tmp_path):
    path = tmp_path / "p.onnx"
    path.write_bytes(files["unnamed"].read_bytes())
    with Server(path, url) as server, Client(server.urls[0], PATIENCE) as client:
        for name in ("arm", "drone"):  # the client never sees the first of these
            path.write_bytes(files[name].read_bytes())
            server.reload()
        assert client.step([1, 1]).tolist() == [2, 2]
        assert client.contract.metadata == Policy(path).contract.metadata


def test_a_reload_may_narrow_the_bounds_and_undo_that_but_not_widen_them(files, tmp_path):
    path = tmp_path / "p.onnx"
    path.write_bytes(files["bounded"].read_bytes())
    with Server(path, TCP) as server, Client(server.urls[0], PATIENCE) as client:
        for name, most in (("narrower", [700, 700]), ("bounded", [900, 800])):
            path.write_bytes(files[name].read_bytes())
            server.reload()
            assert client.step([1e4, 1e4]).tolist() == most
        path.write_bytes(files["unbounded"].read_bytes())
        with pytest.raises(PolicyError, match=r"bounds are wider.*restart the server"):
            server.reload()
        assert client.step([1e4, 1e4]).tolist() == [900, 800]
