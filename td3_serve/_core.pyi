import enum
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

format_version: int
max_file_bytes: int
max_elements: int
never_latch: int

class Error(Exception): ...
class Unsupported(Error): ...

class Fault(enum.IntEnum):
    none = 0
    non_finite_observation = 1
    non_finite_action = 2
    non_finite_state = 3
    stale_observation = 4
    observation_beyond_limit = 5
    wrong_size = 6
    missed_deadline = 7
    backend_failed = 8

class StepWarning(enum.IntFlag):
    action_clipped = 1
    observation_out_of_range = 2

@final
class Status:
    def __init__(self, fault: Fault, element: int = -1) -> None: ...
    def __bool__(self) -> bool: ...
    @property
    def ok(self) -> bool: ...
    @property
    def fault(self) -> Fault: ...
    @property
    def latched(self) -> bool: ...
    @property
    def warnings(self) -> StepWarning: ...
    @property
    def element(self) -> int | None: ...

@final
class Contract:
    @property
    def observation_size(self) -> int: ...
    @property
    def action_size(self) -> int: ...
    @property
    def state_size(self) -> int: ...
    @property
    def observation_names(self) -> list[str] | None: ...
    @property
    def action_names(self) -> list[str] | None: ...
    @property
    def observation_terms(self) -> dict[str, slice]: ...
    @property
    def observation_low(self) -> _Floats: ...
    @property
    def observation_high(self) -> _Floats: ...
    @property
    def action_low(self) -> _Floats: ...
    @property
    def action_high(self) -> _Floats: ...
    @property
    def safe_action(self) -> _Floats: ...
    @property
    def period(self) -> float | None: ...
    @property
    def check_observations(self) -> _Floats: ...
    @property
    def check_actions(self) -> NDArray[np.float64]: ...
    @property
    def tolerance(self) -> NDArray[np.float64]: ...
    @property
    def sealed(self) -> bool: ...
    @property
    def checksum(self) -> str: ...
    @property
    def extras(self) -> dict[str, _Floats]: ...
    @property
    def source(self) -> dict[str, str]: ...
    @property
    def metadata(self) -> dict[str, str]: ...

@final
class Port:
    name: str
    shape: list[int]
    type: str

@final
class Signature:
    observation: Port
    action: Port
    state_in: Port | None
    state_out: Port | None
    batched: bool

@final
class Policy:
    def __init__(
        self,
        contract: Contract,
        bind: Callable[[_Floats, _Floats, _Floats, _Floats], Callable[[], Status | None]],
        remote: bool = False,
    ) -> None: ...
    contract: Contract
    instruction_set: str | None
    layers: list[str]
    def run_batch(
        self,
        observations: _Floats,
        states: _Floats,
        actions: _Floats,
        next_states: _Floats,
        computed: bool,
    ) -> None: ...

@final
class PolicyFile:
    def __init__(self, data: bytes, /) -> None: ...
    signature: Signature
    def contract(self, action_size: int, /) -> Contract: ...
    def load_native(self, instruction_set: str, /) -> Policy: ...

@final
class Evaluator:
    def __init__(self, policy: Policy, /) -> None: ...
    def answer(self, request: _Floats, reply: _Floats) -> Status: ...

class Runner:
    def __init__(
        self,
        policy: Policy,
        hold_steps: int,
        safe_action: Sequence[float],
        max_age: float | None,
        observation_limit: float | None,
        /,
    ) -> None: ...
    @property
    def status(self) -> Status: ...
    def step(self, obs: Any, out: _Floats | None = None, age: float = 0.0) -> _Floats: ...
    def reset(self) -> None: ...

def native_operators() -> list[str]: ...
def instruction_sets() -> list[str]: ...
def take_backend_exception() -> BaseException | None: ...
def read_file(path: str | os.PathLike[str], /) -> bytes: ...
def read_contract(metadata: Mapping[str, str], /) -> Contract: ...
def read_sealed_contract(metadata: Mapping[str, str | bytes], graph: bytes, /) -> Contract: ...
def canonical_form(model: bytes, /) -> bytes: ...
def checksum(graph: bytes, metadata: Mapping[str, str], /) -> str: ...
