"""Which runs there are, and how one is trained and judged."""

import json
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np

from benchmarks.legged.envs import EXAMPLE, Quadrupeds, WithoutGait, judged
from td3_serve import Policy
from td3_train import export, train

GOAL, EPISODES, PPO_SECONDS = 0.2, 512, 400
TD3 = Path(sys.executable).with_name("td3")
_SETTINGS: dict[str, dict[str, Any]] = {
    "example": {"config": EXAMPLE / "settings.toml", "steps": 1_000_000},
    "rough": {"config": EXAMPLE / "settings.toml", "steps": 1_000_000, "action_smoothness": 0},
    "no-gait": {"preset": "legged", "steps": 1_500_000},
}


class Run(NamedTuple):
    # One of _SETTINGS, or "ppo-" and its number of envs.
    learner: str
    robot: str
    seed: int


STUDIES = {
    "seeds": [Run("example", robot, seed) for seed in range(3) for robot in ("go1", "own")],
    "smoothness": [Run(each, "go1", 0) for each in ("example", "rough")],
    "reward": [Run("no-gait", robot, 0) for robot in ("go1", "own")],
    "ppo": [Run(f"ppo-{envs}", "go1", 0) for envs in (256, 4096)],
}


def _judged_file(path: Path, env: Any) -> dict[str, float]:
    """It is given the raw readings, and its joint targets go to the motors."""
    policy, spec = Policy(path), env.policy_spec["action"]
    memory = np.zeros((env.num_envs, policy.contract.state_size), np.float32)

    def act(_: Any) -> Any:
        qpos, qvel = env.sim.qpos, env.sim.qvel
        readings = np.hstack([qvel[:, 3:6], env.gravity, env.command, qpos[:, 7:], qvel[:, 6:]])
        targets, memory[:] = policy(readings.astype(np.float32), memory)
        return (targets - spec["offset"]) / spec["scale"]

    return judged(env, act, seed=2)


def _rehearsed(policy: Path, model: Path) -> dict[str, Any]:
    """For a minute, late and pushed, with a fifth more mass and on a more slippery floor."""
    spec = mujoco.MjSpec.from_file(str(model))
    masses, inertias = (compiled := spec.compile()).body_mass, compiled.body_inertia
    for body in spec.bodies[1:]:
        body.explicitinertial, body.mass = True, 1.2 * masses[body.id]
        body.inertia, body.ipos = 1.2 * inertias[body.id], compiled.body_ipos[body.id]
        body.iquat = compiled.body_iquat[body.id]
    for geom in spec.geoms:
        geom.friction[0] = 0.45
    (changed := policy.with_name("changed.xml")).write_text(spec.to_xml())
    options = ["--seconds=60", "--command=0.8,0,0.3", "--delay=0.02", "--push=40", "--json"]
    command = [str(TD3), "sim", str(policy), str(changed), *options]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    return {name: report[name] for name in ("fell_at", "faults", "velocity_error", "followed")}


def _by_td3(run: Run, model: Path, folder: Path) -> dict[str, Any]:
    make = partial(WithoutGait if run.learner == "no-gait" else Quadrupeds, str(model))
    start = time.time()
    trained = train(
        make,
        eval_env=partial(make, randomize=False),
        seed=run.seed,
        device="cpu",
        out=folder,
        progress=False,
        **_SETTINGS[run.learner],
    )
    seconds, metrics = time.time() - start, trained.metrics
    has_walked = (metrics["eval_info/velocity_error"] < GOAL) & (metrics["eval_length"] > 295)
    policy, first = export(trained, folder / "policy.onnx"), np.flatnonzero(has_walked)[:1]
    return {
        "seconds": seconds,
        "goal_at": [[metrics["step"][i], metrics["time"][i] - start] for i in first],
        "nominal": _judged_file(policy, make(EPISODES, randomize=False)),
        "randomized": _judged_file(policy, make(EPISODES)),
        "rehearsal": _rehearsed(policy, model),
    }


def _by_ppo(run: Run, model: Path, python: str) -> dict[str, Any]:
    given = model, run.learner.removeprefix("ppo-"), run.seed, GOAL, PPO_SECONDS
    command = [python, "-m", "benchmarks.legged.ppo", *map(str, given)]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return dict(json.loads(lines.splitlines()[-1]))


def finish(run: Run, go1: Path, out: Path, peers: str) -> dict[str, Any]:
    folder = out / "-".join(map(str, run))
    if not (saved := folder / "result.json").exists():
        shutil.rmtree(folder, ignore_errors=True)  # a broken run's time would be wrong
        folder.mkdir(parents=True)
        model = go1 if run.robot == "go1" else EXAMPLE / "robot.xml"
        is_ours = run.learner in _SETTINGS
        result = _by_td3(run, model, folder) if is_ours else _by_ppo(run, model, peers)
        saved.write_text(json.dumps(result))
    return dict(json.loads(saved.read_text()))
