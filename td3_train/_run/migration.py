"""Checkpoints of format version 1, which kept each running episode in arrays of its own."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from td3_train._run.checkpoint import Arrays, Checkpoint


def _windows(checkpoint: "Checkpoint", envs: list[int], inputs: int, actions: int) -> "Arrays":
    """Each row of an old window is one step: inputs, action, reward, next inputs and a flag."""
    length, gamma, count = checkpoint.config.n_step, checkpoint.config.gamma, len(envs)
    starts, ends = (
        np.zeros((count, length, inputs + actions), "f"),
        np.zeros((count, 1, inputs), "f"),
    )
    returns, held = np.zeros((count, length)), np.zeros(count, np.intp)
    for slot, env in enumerate(envs):
        for step in checkpoint.group(f"episode.{env}").get("window", ()):
            starts[slot, held[slot]], ends[slot] = step[: inputs + actions], step[-inputs - 1 : -1]
            earlier = np.append(0, returns[slot, :-1])
            returns[slot] = earlier + float(step[inputs + actions]) * gamma ** np.arange(length)
            held[slot] += 1
    rows = {"obs": starts[..., :inputs], "action": starts[..., inputs:], "next_obs": ends}
    parts = rows | {"returns": returns, "taken": held, "held": held}
    return {f"windows.{name}": array for name, array in parts.items()}


def _agent(checkpoint: "Checkpoint", agent: dict[str, Any]) -> "Arrays":
    turns = dict(agent.pop("turns"))
    envs = sorted({*agent["experience"].pop("running"), *turns})
    inputs = checkpoint["actor.weight0"].shape[1]
    actions = len(checkpoint.state["interface"]["actions"]["low"])
    episodes = [checkpoint.group(f"episode.{env}") for env in envs]

    def stacked(name: str, width: int, dtype: Any) -> NDArray[Any]:
        rows = [each.get(name, np.zeros(width)) for each in episodes]
        return np.array(rows, dtype).reshape(len(envs), width)

    arrays = _windows(checkpoint, envs, inputs, actions)
    for old, new in (("acted", "explorer"), ("observed", "observed")):
        arrays[f"{new}.past"] = stacked(old, inputs, np.float32)
        arrays[f"{new}.has_past"] = np.array([old in each for each in episodes], bool)
    arrays["explorer.noise"] = stacked("noise", actions, np.float64)
    arrays["explorer.turns"] = np.array([turns.get(env, 0) for env in envs], np.intp)
    # Of its one data file, only the number of rows is known.
    datasets = [{"rows": agent["logged"]}] if agent["logged"] else []
    agent |= {"envs": envs, "last_batch": 1, "datasets": datasets}
    return arrays


def from_version_1(checkpoint: "Checkpoint") -> "Arrays":
    """Changes its state in place, and gives the arrays that it lacks."""
    state, shape = checkpoint.state, (2, len(checkpoint["statistics.mean"]))
    arrays: Arrays = {
        "statistics.rests": np.zeros(shape, "f"),
        "statistics.resting": np.zeros(shape),
    }
    if "agent" in state:
        arrays |= _agent(checkpoint, state["agent"])
    if "collector" in state:
        collector = state["collector"]
        state["episodes"] = {
            "count": collector.pop("episodes"),
            "running": collector.pop("running"),
        }
        trace = checkpoint.group("trace")
        collector["traces"] = [[0, collector["starts"]]] if trace else []
        arrays |= {f"trace.0.{name}": array for name, array in trace.items()}
    return arrays
