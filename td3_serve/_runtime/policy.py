"""A loaded and checked policy."""

import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from td3_serve import _core
from td3_serve._runtime import backends, devices
from td3_serve._runtime.tolerances import Tolerances
from td3_serve._shared.errors import FallbackWarning, PolicyError, UsageError, printable
from td3_serve._shared.files import fingerprint
from td3_serve._shared.labels import is_plain
from td3_serve._shared.libraries import require
from td3_serve._shared.observation import Flattener, Floats, as_floats

if TYPE_CHECKING:
    from td3_serve._runtime.tensors import Fill


# What a process makes of the file's bytes, and another process must make anew.
_LOADED = ("_loaded", "_batcher", "_fill", "_shortcut", "_flatten")


class Policy:
    """An ONNX or TorchScript policy file. It is immutable, and threads may share it.
    Its pickle holds the file's bytes, and so does not depend on the file.

    Loading verifies the checksum and runs the file's check vectors on the chosen back end and
    `device`, which is "cpu", "cuda" or "cuda:N".
    `instruction_set` forces one of `instruction_sets()` on the native back end.
    `float16_tolerance` or `int8_tolerance` rounds the weights to that format, in each layer where
    no action is then off by more, in its own units, on thousands of observations.
    `threads` limits those that a large batch is spread over.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        backend: str = "auto",
        device: str = "cpu",
        *,
        instruction_set: str | None = None,
        float16_tolerance: float | None = None,
        int8_tolerance: float | None = None,
        threads: int | None = None,
    ) -> None:
        self._gpu = devices.gpu_named(device)
        if threads is not None and not (isinstance(threads, Integral) and 1 <= threads <= 4096):
            raise UsageError(f"threads must be from 1 to 4096, not {threads!r}")
        self._path, self._tolerances = Path(path), Tolerances(float16_tolerance, int8_tolerance)
        # What a server needs to load the file again, and to tell when that is due.
        self._absolute_path = self._path.absolute()
        self._fingerprint = fingerprint(self._path)
        self._choices = backend, instruction_set, threads
        with self._naming_the_file():
            self._data = _core.read_file(self._path)
        self._load()
        if self.fallback_reason:
            warnings.warn(
                f"{self._path}: running on ONNX Runtime, since {self.fallback_reason}",
                FallbackWarning,
                stacklevel=2,
            )
        if caveat := self.contract.source.get("warning"):
            warnings.warn(f"{self._path}: {printable(caveat)}", stacklevel=2)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (_core.Error, PolicyError) as error:
            cause = str(error).replace("td3 import FILE", f"td3 import {self._path}")
            where = "" if self._gpu is None else f" on {self.device}"
            raise PolicyError(f"{self._path}{where}: {cause}") from None

    def _load(self) -> None:
        backend, instruction_set, threads = self._choices
        with self._naming_the_file():
            self._loaded = backends.load(
                self._data, backend, instruction_set, self._tolerances, self._gpu
            )
        contract = self.contract
        self._sizes = contract.observation_size, contract.state_size, contract.action_size
        self._batcher = _core.Batcher(self._loaded.core, threads or 0)

    def _reloaded(self) -> "Policy":
        """What the file holds now, loaded in the same way."""
        backend, instruction_set, threads = self._choices
        return Policy(
            self._absolute_path,
            backend,
            self.device,
            instruction_set=instruction_set,
            threads=threads,
            **self._tolerances._asdict(),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _LOADED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load()

    @property
    def path(self) -> Path:
        return self._path

    @property
    def contract(self) -> _core.Contract:
        return self._loaded.core.contract

    @property
    def backend(self) -> str:
        """One of "native", "onnxruntime" and "torchscript"."""
        return self._loaded.backend

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return "cpu" if self._gpu is None else f"cuda:{self._gpu}"

    @property
    def instruction_set(self) -> str | None:
        """The native back end's kernels; None on another back end, or on a GPU."""
        return self._loaded.core.instruction_set

    @property
    def fallback_reason(self) -> str | None:
        """Why `backend="auto"` did not take the native back end."""
        return self._loaded.fallback_reason

    @property
    def float16_tolerance(self) -> float | None:
        return self._tolerances.float16_tolerance

    @property
    def int8_tolerance(self) -> float | None:
        return self._tolerances.int8_tolerance

    @property
    def check_error(self) -> float | None:
        """The most that an action was off in the check vectors, and in rounded weights' trials.

        None for a file without check vectors.
        """
        error = self._loaded.core.check_error
        return None if math.isnan(error) else error

    @overload
    def __call__(self, batch: Floats) -> Floats: ...
    @overload
    def __call__(self, batch: Floats, state: Any) -> tuple[Floats, Floats]: ...
    @overload
    def __call__(self, batch: Any, state: Any = None) -> Any: ...

    def __call__(self, batch: Any, state: Any = None) -> Any:
        """Actions (B, M) for observations (B, N); with memory, also the next state (B, S).

        A data frame, or a mapping from terms to (B, size), binds by name.
        A state of zeros starts an episode. A row with a fault gets NaN actions and keeps its state.
        A batch on the policy's GPU gives results there, of its own kind, on the caller's stream.
        """
        if not is_plain(batch):
            try:
                if (gpu := devices.gpu_holding(batch)) is not None:
                    quick = self._shortcut(batch) if gpu == self._gpu and state is None else None
                    return self._call_on_gpu(batch, None, state) if quick is None else quick
                if (terms := self._flatten.terms_of(batch)) is not None:
                    if any(devices.gpu_holding(value) is not None for _, value in terms):
                        return self._call_on_gpu(terms[0][1], terms, state)
                    batch = np.concatenate(self._flatten.columns(terms, as_floats), axis=1)
            except _core.Error as error:
                raise PolicyError(f"{self._path}: the back end failed: {error}") from None
        _, state_size, action_size = self._sizes
        observations = as_floats(batch, "the batch")
        given = None if state is None else as_floats(state, "the state")
        shape = self._state_shape(observations, given)
        states = np.zeros(shape, np.float32) if given is None else given

        actions = np.empty((len(observations), action_size), np.float32)
        next_states = np.empty(shape, np.float32)
        whole_batch = self._loaded.run_batch if len(observations) else None
        if whole_batch:
            whole_batch(observations, states, actions, next_states)
        try:
            self._batcher.run(observations, states, actions, next_states, whole_batch is not None)
        except _core.Error as error:
            raise PolicyError(f"{self._path}: the back end failed: {error}") from None
        return (actions, next_states) if state_size or state is not None else actions

    def _state_shape(self, observations: Any, states: Any) -> tuple[int, int]:
        observation_size, state_size, _ = self._sizes
        if observations.ndim != 2 or observations.shape[1] != observation_size:
            raise UsageError(
                f"the batch has the shape {tuple(observations.shape)} instead of "
                f"(rows, {observation_size}). For one observation, use Runner.step"
            )
        shape = (observations.shape[0], state_size)
        if states is not None and states.shape != shape:
            raise UsageError(f"the state has the shape {tuple(states.shape)} instead of {shape}")
        return shape

    @cached_property
    def _flatten(self) -> Flattener:
        contract = self.contract
        return Flattener(self._sizes[0], contract.observation_names, contract.observation_terms)

    @cached_property
    def _fill(self) -> "Fill":
        require("torch")
        assert self._loaded.make_fill
        return self._loaded.make_fill()

    @cached_property
    def _shortcut(self) -> Callable[[Any], Any]:
        if self.backend != "native" or self.contract.state_size:
            return lambda _: None
        require("torch")
        from td3_serve._runtime import tensors

        return tensors.shortcut(self._loaded.core)

    def _call_on_gpu(self, batch: Any, terms: list[tuple[str, Any]] | None, state: Any) -> Any:
        """With `terms`, `batch` is one of them, whose library and stream stand for all."""
        parts = [(f"observation {name!r}", value) for name, value in terms or ()]
        for what, array in (*(parts or [("batch", batch)]), ("state", state)):
            if array is not None and (gpu := devices.gpu_holding(array)) != self._gpu:
                place = "cpu" if gpu is None else f"cuda:{gpu}"
                raise UsageError(
                    f"the {what} is on {place}, and the policy on {self.device}. Move it there, "
                    f"or load the policy with device={place!r}"
                )
        fill, (_, state_size, action_size) = self._fill, self._sizes
        from td3_serve._runtime import tensors

        def work() -> list[Any]:
            if terms:
                observations = tensors.side_by_side(self._flatten.columns(terms, tensors.as_tensor))
            else:
                observations = tensors.as_tensor(batch, "the batch")
            given = None if state is None else tensors.as_tensor(state, "the state")
            shape = self._state_shape(observations, given)
            states = observations.new_zeros(shape) if given is None else given
            actions = observations.new_empty((shape[0], action_size))
            next_states = observations.new_empty(shape)
            if shape[0]:
                fill(observations, states, actions, next_states)
            return [actions, next_states] if state_size or state is not None else [actions]

        assert self._gpu is not None
        results = tensors.on_callers_stream(self._gpu, batch, work)
        return tuple(results) if len(results) > 1 else results[0]

    def __repr__(self) -> str:
        device = "" if self._gpu is None else f", device={self.device!r}"
        return f"Policy({str(self._path)!r}, backend={self.backend!r}{device})"
