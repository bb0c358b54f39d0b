"""A run's `--data`, on its way into the buffer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from td3_serve._errors import UsageError
from td3_train._agent.state import AgentState
from td3_train._config.schema import Config
from td3_train._data.recordings import Reward
from td3_train._data.sources import Log, read_log
from td3_train._envs.batch import Steps
from td3_train._envs.interface import Interface


@dataclass(frozen=True)
class Data:
    files: Sequence[Path]
    reward: Reward | None

    def read(self, known: Sequence[str | None] = ()) -> list[Log]:
        """A file whose name is `known` may be gone by now: the checkpoint has its rows."""
        logs = [read_log(file) for file in self.files if file.exists() or file.name not in known]
        if self.reward and not known and not any(log.is_recording for log in logs):
            raise UsageError("--reward is for recordings in --data. Other data has its own rewards")
        return logs

    def steps(
        self, logs: Sequence[Log], interface: Interface, config: Config
    ) -> list[tuple[Path, Steps]]:
        return [(log.source, log.steps(interface, self.reward, config.offline)) for log in logs]


def add_logs(
    state: AgentState, logs: Sequence[tuple[Path, Steps]], say: Callable[[str], None]
) -> None:
    for source, steps in logs:
        if state.has_logged(steps):
            say(f"The transitions of {source} have been read already")
        else:
            state.add_logged(steps, source.name)
            say(f"Read {len(steps.envs):,} transitions from {source}")
