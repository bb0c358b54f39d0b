"""Long Ray tasks that each have a process to themselves, and that save when they are cancelled."""

import gc
import importlib
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from td3_train._cluster.session import is_private, this_node

# Amounts of Ray's resources. Each bundle is on one node.
Bundles = list[dict[str, float]]

_POLL_SECONDS = 0.25


class Tasks:
    """Those that have not finished."""

    def __init__(self) -> None:
        self._names: dict[Any, str] = {}
        self._groups: dict[Any, Any] = {}
        # With a runtime_env of their own, they get no process that the user's tasks have run in.
        self._options = {} if is_private() else {"runtime_env": {"env_vars": {"TD3_TASK": "1"}}}

    def __len__(self) -> int:
        return len(self._names)

    def submit(
        self, name: str, function: Any, arguments: Any, bundles: Bundles, has_workers: bool
    ) -> None:
        """The first bundle is the task's own.

        While a task waits for workers, Ray lends its CPUs to the next, unless a placement group
        holds them.
        """
        options: dict[str, Any] = {"num_cpus": bundles[0]["CPU"], "num_gpus": bundles[0]["GPU"]}
        if group := has_workers and ray.util.placement_group(bundles):
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, 0)
        task = function.options(name=name, **self._options, **options).remote(*arguments)
        self._names[task], self._groups[task] = name, group

    def wait(self) -> tuple[str, Any] | None:
        """A task's name with its result or RayError, or None after a short wait."""
        for task in ray.wait(list(self._names), timeout=_POLL_SECONDS)[0]:
            if group := self._groups.pop(task):
                ray.util.remove_placement_group(group)
            name = self._names.pop(task)
            try:
                return name, ray.get(task)
            except RayError as error:
                return name, error
        return None

    def close(self) -> None:
        """Cancels the rest, and waits until those that run have saved."""
        for task in reversed(self._names):  # so that none takes the place of a cancelled one
            ray.cancel(task, recursive=False)
        while self:
            self.wait()


@contextmanager
def actor_on_this_node(kind: type) -> Iterator[Any]:
    here = NodeAffinitySchedulingStrategy(this_node(), soft=False)
    actor: Any = ray.remote(kind).options(num_cpus=0, scheduling_strategy=here).remote()
    try:
        yield actor
    finally:
        ray.kill(actor)


def result_of(call: "ray.ObjectRef[Any]") -> Any:
    """Within a task, `ray.get` would let another start on its CPUs."""
    return call.future().result()


def take_signals() -> None:
    """Makes signals act in a task as they do in a program. A cancellation comes as SIGINT."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})


def end_or_restart() -> NoReturn:
    """After SIGTERM. If the whole job got it, a cancellation follows. Otherwise Ray tries again."""
    for _ in range(20):
        if ray.get_runtime_context().is_canceled():
            raise KeyboardInterrupt
        time.sleep(_POLL_SECONDS)
    raise SystemExit(128 + signal.SIGTERM)


def take_warnings(send: Callable[[str], "ray.ObjectRef[None]"]) -> None:
    """Those of a forked process stay in Ray's logs, since it cannot use Ray."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        send(str(message)).future().exception()  # waits, and lets no failure stop the task

    before, warnings.showwarning = warnings.showwarning, show
    os.register_at_fork(after_in_child=lambda: setattr(warnings, "showwarning", before))


def import_for_good(module: str) -> None:
    """Without the garbage collector's passes over what it makes, which never becomes garbage."""
    gc.disable()
    importlib.import_module(module)
    gc.freeze()
    gc.enable()
