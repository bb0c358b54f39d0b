import json
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from graphs import imported, nodes_of, onnx_model, saved

JOINTS = ["hip", "knee"]


@pytest.fixture
def mirror(command):
    """Makes a policy whose actions are its observations, with the terms of these names."""

    def make(*terms, period=0.02):
        sized = {True: {"names": JOINTS}, False: {"size": 3}}
        terms = [{"name": t} | sized["joint" in t] if isinstance(t, str) else t for t in terms]
        size = sum(len(term["names"]) if "names" in term else term.get("size", 3) for term in terms)
        model = onnx_model(nodes_of("y = Identity x"), {"x": [1, size]}, {"y": None})
        spec = {"observation": terms} | ({"period": period} if period else {})
        source = saved(model, Path("net.onnx"))
        return imported(source, Path("mirror.onnx"), spec=tomli_w.dumps(spec)).path

    return make


@pytest.fixture
def replay(command, capsys):
    """The report, with the `actions`, and each finding's element and kind in `found`."""

    def run(policy, bag, *options):
        capsys.readouterr()
        status, out, err = command("replay", policy, bag, *options, "--json", "-o", "actions.csv")
        assert (status, err) == (0, "")
        report = json.loads(out)
        report["found"] = [(each["element"], each["kind"]) for each in report["findings"]]
        return report | {"actions": np.loadtxt("actions.csv", delimiter=",", skiprows=1, ndmin=2)}

    return run


@pytest.fixture
def refusal(command):
    def run(*arguments):
        status, _, err = command("replay", *arguments)
        assert status == 2
        return err

    return run
