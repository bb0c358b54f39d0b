"""Train a TD3 actor and export it. torch and gymnasium load when a name is first used."""

from typing import TYPE_CHECKING

from td3_serve._shared import lazy as _lazy
from td3_train._errors import CheckpointError, TrainingError

if TYPE_CHECKING:
    from td3_train._agent.agent import Agent
    from td3_train._config.schema import Config
    from td3_train._evaluate.command import evaluate
    from td3_train._evaluate.episodes import Evaluation
    from td3_train._evaluate.plot import plot
    from td3_train._exporters.command import export
    from td3_train._learn.losses import Losses
    from td3_train._run.loop import Progress
    from td3_train._run.train import Run, train
    from td3_train._sweeps import sweep
    from td3_train._sweeps.summary import Summary
else:
    __getattr__, __dir__ = _lazy.lazily(
        __name__,
        {
            "_agent.agent": ["Agent"],
            "_config.schema": ["Config"],
            "_evaluate.command": ["evaluate"],
            "_evaluate.episodes": ["Evaluation"],
            "_evaluate.plot": ["plot"],
            "_exporters.command": ["export"],
            "_run.loop": ["Progress"],
            "_learn.losses": ["Losses"],
            "_sweeps": ["sweep"],
            "_sweeps.summary": ["Summary"],
            "_run.train": ["Run", "train"],
        },
    )

__all__ = [
    "Agent",
    "CheckpointError",
    "Config",
    "Evaluation",
    "Losses",
    "Progress",
    "Run",
    "Summary",
    "TrainingError",
    "evaluate",
    "export",
    "plot",
    "sweep",
    "train",
]
