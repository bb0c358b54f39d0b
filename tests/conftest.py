import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side
# A shell starts a background job with Ctrl-C ignored, and tests send it to their own processes.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """The command within this process, which saves importing torch each time."""
    from td3_serve._cli.main import main

    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["td3", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def policies():
    """The folder of real policies from public projects."""
    from real_policies import FOLDER

    if not FOLDER.is_dir():
        pytest.skip(f"no real policies in {FOLDER}: set TD3_TEST_POLICIES")
    return FOLDER


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A short Pendulum run. Tests must not change it."""
    from agents import SMALL

    from td3_train import train

    names = {"observation_names": ["cos", "sin", "speed"], "action_names": ["torque"]}
    out = tmp_path_factory.mktemp("pendulum") / "run"
    return train("Pendulum-v1", steps=400, out=out, **SMALL, **names)


@pytest.fixture(scope="session")
def policy_file(run):
    from td3_train import export

    return export(run, run.path.parent / "policy.onnx")


@pytest.fixture(scope="session")
def tank_file(tmp_path_factory):
    """A policy that has seen eight episodes of a plant, and only a part of its Box."""
    from agents import SMALL
    from plant_envs import Tank

    from td3_train import export, train

    run = train(Tank, steps=80, out=tmp_path_factory.mktemp("tank") / "run", **SMALL)
    return export(run, run.path / "tank.onnx")


@pytest.fixture(scope="session")
def memory_file(tmp_path_factory):
    """A policy with a history of 3 and its previous action: 2 observations, 3 actions."""
    from agents import uneven_agent

    from td3_train import export

    agent = uneven_agent(history=3, previous_action=True)
    return export(agent, tmp_path_factory.mktemp("memory") / "memory.onnx")


@pytest.fixture
def short_run(tmp_path):
    """Trains for a few steps into `tmp_path / "run"`."""
    from agents import SMALL

    from td3_train import train

    return lambda env=None, **settings: train(
        env, **SMALL | {"steps": 60, "out": tmp_path / "run"} | settings
    )


@pytest.fixture(scope="session")
def swinger(tmp_path_factory):
    """A policy that swings Pendulum up and balances it."""
    from td3_train import export, train

    settings = {"actor_hidden": [64, 64], "critic_hidden": [64, 64], "gamma": 0.98, "tau": 0.02}
    settings |= {"actor_lr": 1e-3, "critic_lr": 1e-3, "batch_size": 128, "threads": 1}
    run = train("Pendulum-v1", steps=10_000, out=tmp_path_factory.mktemp("swing"), **settings)
    return export(run, run.path / "policy.onnx")
