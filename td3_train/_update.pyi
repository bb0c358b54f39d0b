from collections.abc import Sequence
from typing import final

from td3_serve._shared.observation import Floats
from td3_train._config.schema import Config
from td3_train._learn.native import Group

@final
class Executor:
    def __init__(
        self, config: Config, critics: Group, actors: list[Group], instruction_set: str, /
    ) -> None: ...
    def descend(
        self,
        columns: Sequence[Floats],
        noise: Floats,
        members: Sequence[int],
        actors_turn: bool,
        threads: int,
        /,
    ) -> tuple[float, float, list[float]]: ...
    def act(self, which: int, features: Floats, /) -> Floats: ...
