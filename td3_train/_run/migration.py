"""Checkpoints of format version 1, which kept each running episode in arrays of its own."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from td3_train._data.statistics import RunningStatistics

if TYPE_CHECKING:
    from td3_train._run.checkpoint import Arrays, Checkpoint


def _windows(checkpoint: "Checkpoint", envs: list[int], inputs: int, actions: int) -> "Arrays":
    """Each row of an old window is one step: inputs, action, reward, next inputs and a flag."""
    length, gamma, count = checkpoint.config.n_step, checkpoint.config.gamma, len(envs)
    starts, ends = np.zeros((count, length, inputs + actions), "f"), np.zeros((count, inputs), "f")
    returns, held = np.zeros((count, length)), np.zeros(count, np.intp)
    for slot, env in enumerate(envs):
        newest_first = checkpoint.group(f"episode.{env}").get("window", np.zeros(0))[::-1]
        for age, step in enumerate(newest_first):
            starts[slot, age], ends[slot] = (
                step[: inputs + actions],
                newest_first[0][-inputs - 1 : -1],
            )
            returns[slot, age] = float(step[inputs + actions]) + gamma * returns[slot, age - 1]
            held[slot] += 1
    parts = {
        "starts": starts,
        "ends": ends,
        "returns": returns,
        "held": held,
        "so_far": np.zeros(count),
    }
    return {f"windows.{name}": array for name, array in parts.items()}


def _agent(
    checkpoint: "Checkpoint", agent: dict[str, Any], statistics: RunningStatistics
) -> "Arrays":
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
    # The rewards' extremes were not kept, so the buffer's returns stand for them.
    for name in sorted(name for name in checkpoint.names if name.startswith("buffer.")):
        statistics.note_rewards(checkpoint[name][:, inputs + actions].tolist(), 0)
    agent["experience"]["logs"] = [0, agent["logged"]] if agent["logged"] else []
    # Of its one data file, only the number of rows is known.
    datasets = [{"rows": agent["logged"]}] if agent["logged"] else []
    agent |= {"envs": envs, "last_batch": 1, "datasets": datasets}
    return arrays


def from_version_1(checkpoint: "Checkpoint") -> "Arrays":
    """Changes its state in place, and gives the arrays that it lacks."""
    state, size = checkpoint.state, len(checkpoint["statistics.mean"])
    statistics = RunningStatistics(size, checkpoint.config)
    arrays = {n: live for n, live in statistics.arrays().items() if n not in checkpoint.names}
    if "agent" in state:
        arrays |= _agent(checkpoint, state["agent"], statistics)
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
