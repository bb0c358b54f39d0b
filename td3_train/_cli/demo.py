"""`td3 demo`: the whole path, on Pendulum."""

import itertools
from pathlib import Path

import gymnasium

from td3_serve import Client, Policy, Runner
from td3_serve._bench.latency import measure
from td3_serve._cli.display import show_latency
from td3_serve._shared.outputs import Output
from td3_serve.server import Server
from td3_train._envs.make import batch_of
from td3_train._envs.spaces import Observations, Reader
from td3_train._envs.wrappers import as_given
from td3_train._errors import TrainingError
from td3_train._evaluate.episodes import Episodes, RowByRow
from td3_train._exporters.command import export
from td3_train._reporter import say
from td3_train._run.train import train

ENV = "Pendulum-v1"
SOLVED = -200
_EPISODES = 100
_SERVED_EPISODES = 10


def _fresh_folder() -> Path:
    names = itertools.chain(["demo"], (f"demo-{n}" for n in itertools.count(2)))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def demo(out: Path | None, steps: int, seed: int, force: bool = False) -> None:
    folder = out or _fresh_folder()
    Output(folder / "policy.onnx", "policy", force=force)  # refused before training
    say(f"1/4 Training on {ENV}")
    run = train(
        ENV,
        "huber",
        out=folder,
        steps=steps,
        seed=seed,
        device="cpu",
        eval_episodes=20,
        observation_names=["cos_angle", "sin_angle", "angular_velocity"],
        action_names=["torque"],
    )
    say("2/4 Exporting")
    policy = Policy(export(run, run.path / "policy.onnx", force=force))
    print(f"Policy: {policy.path}")

    say("3/4 Driving the pendulum")
    with gymnasium.make(ENV) as env:
        observations = Observations.of(env.observation_space)
        envs = batch_of([as_given(env)], Reader(observations, observations))
        local = (
            Episodes(_EPISODES, 200).run(envs, RowByRow(lambda: Runner(policy).step), 0).result()
        )
        verdict = "solved" if local.mean_return > SOLVED else "not solved"
        print(
            f"C++ runner: mean return {local.mean_return:.1f} over {_EPISODES} episodes "
            f"({verdict}: the mark is {SOLVED})"
        )
        with Server(policy, "tcp://127.0.0.1:0") as server, Client(server.urls[0], 1.0) as client:
            served = (
                Episodes(_SERVED_EPISODES, 200).run(envs, RowByRow(lambda: client.step), 0).result()
            )
    if served.returns != local.returns[:_SERVED_EPISODES]:
        raise TrainingError("the server's actions differ from the runner's")
    print(f"Server at {server.urls[0]}: the same returns in the first {_SERVED_EPISODES} episodes")

    say("4/4 Timing one step")
    show_latency(measure(policy))
    print(f"Next: td3 inspect {policy.path}")
