"""`init`, on a machine that has changed since the policy was trained."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium
import mujoco
import numpy as np

from benchmarks.legged.envs import EXAMPLE, Quadrupeds
from td3_train import Run, train

# The stiffness of the changed quadruped's servos. The first is the example's.
_SERVOS = {"load": 35, "load and weak servos": 15}


def _curve(run: Run, column: str = "eval_return") -> list[tuple[int, float]]:
    metrics = run.metrics
    rows = np.flatnonzero(np.isfinite(metrics[column]))
    return [(int(metrics["step"][i]), round(float(metrics[column][i]), 3)) for i in rows]


def _heavier_cheetah() -> gymnasium.Env[Any, Any]:
    env = gymnasium.make("HalfCheetah-v5")
    model = env.get_wrapper_attr("model")
    mujoco.mj_setTotalmass(model, 1.3 * mujoco.mj_getTotalmass(model))
    mujoco.mj_setConst(model, env.get_wrapper_attr("data"))
    return env


def heavier_cheetah(policy: Path, seed: int, folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {"steps": 50_000, "eval_every": 2500, "seed": seed, "threads": 1}
    return {
        "returns": _curve(
            train(_heavier_cheetah, init=policy, out=folder / "run", progress=False, **settings)
        )
    }


def _changed_robot(path: Path) -> Path:
    """With a load of half its mass on the base, behind the middle."""
    spec = mujoco.MjSpec.from_file(str(EXAMPLE / "robot.xml"))
    load = 0.5 * mujoco.mj_getTotalmass(spec.compile())
    base = spec.worldbody.first_body()
    base.add_body(pos=[-0.08, 0, 0.08], mass=load, inertia=[0.01] * 3, explicitinertial=True)
    path.write_text(spec.to_xml())
    return path


def changed_quadruped(_: Path, seed: int, folder: Path) -> dict[str, Any]:
    """The example's own policy file for 200,000 steps, beside a new run of the example's length."""
    robot, result = str(_changed_robot(folder / "robot.xml")), {}
    runs: dict[str, dict[str, Any]] = {
        "init": {"init": EXAMPLE / "policy.onnx", "steps": 200_000, "eval_every": 40_000},
        "new": {"steps": 1_000_000, "eval_every": 100_000},
    }
    for change, start in product(_SERVOS, runs):
        run = train(
            partial(Quadrupeds, robot, stiffness=_SERVOS[change]),
            config=EXAMPLE / "settings.toml",
            out=folder / (name := f"{change}, {start}"),
            progress=False,
            seed=seed,
            eval_episodes=32,
            threads=1,
            **runs[start],
        )
        result[name] = {"returns": _curve(run), "errors": _curve(run, "eval_info/velocity_error")}
    return result
