"""A run's `--data`, on its way into the buffer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from td3_serve._ros.bags import bag_at
from td3_serve._shared.errors import UsageError
from td3_train._agent.state import AgentState
from td3_train._config.schema import Config
from td3_train._data.recordings import Reward
from td3_train._data.sources import Log, read_log
from td3_train._envs.batch import Steps
from td3_train._envs.interface import Interface

_READ_ALREADY = "The transitions of {} have been read already"


@dataclass(frozen=True)
class Data:
    files: Sequence[Path]
    reward: Reward | None
    topics: Sequence[str] = ()

    def read(self, has_env: bool = True) -> list[Log]:
        logs = [read_log(file, self.topics, has_env) for file in self.files]
        if self.topics and not any(map(bag_at, self.files)):
            raise UsageError("--topic is for ROS bags in --data")
        if self.reward and not any(log.needs_reward for log in logs):
            raise UsageError(
                "--reward is for recordings and bags in --data. Other data has its own rewards"
            )
        return logs

    def read_new(self, state: AgentState, say: Callable[[str], None]) -> list[Log]:
        """For a resumed run. A file that it has read may be gone: the checkpoint has its rows."""
        known = [each.get("name") for each in state.datasets]
        gone = [file for file in self.files if not file.exists() and file.name in known]
        for file in gone:
            say(_READ_ALREADY.format(file))
        return (
            [read_log(file, self.topics) for file in self.files if file not in gone]
            if known
            else self.read()
        )

    def steps(
        self, logs: Sequence[Log], interface: Interface, config: Config
    ) -> list[tuple[Path, Steps]]:
        return [(log.source, log.steps(interface, self.reward, config.offline)) for log in logs]


def add_logs(
    state: AgentState, logs: Sequence[tuple[Path, Steps]], say: Callable[[str], None]
) -> None:
    for source, steps in logs:
        try:
            if not len((new := steps.only(slice(state.rows_logged(steps), None))).envs):
                say(_READ_ALREADY.format(source))
                continue
            state.add_logged(new, source.name)
        except UsageError as error:
            raise UsageError(f"{source}: {error}") from None
        say(f"Read {len(new.envs):,} transitions from {source}")
