"""The policies that a server has, and their reloading."""

import json
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from td3_serve import _core
from td3_serve._protocol.frame import checksum_of
from td3_serve._runtime.compatibility import REPLACES, wider_bounds
from td3_serve._runtime.policy import Policy
from td3_serve._shared.errors import PolicyError, Td3Error, UsageError, listing, printable
from td3_serve._shared.files import fingerprint
from td3_serve._shared.observation import Floats
from td3_serve.server._log import log

Source = Policy | str | os.PathLike[str]
Sources = Source | Iterable[Source] | Mapping[str, Source]
TRANSPORTS = ("unix", "tcp", "http", "https")

_LOOK_EVERY = 0.2
_UNVERIFIED = (
    "it has no checksum, so a copy that is still under way would look whole. Seal it with "
    "`td3 import FILE -o policy.onnx`, or send SIGHUP once it is whole"
)
# Of the policies before a reload, this many are named to clients.
_REMEMBERED = 256


class Version:
    """One file's policy, until a reload retires it."""

    def __init__(self, policy: Policy, before: "Version | None" = None) -> None:
        self.policy, self.contract = policy, policy.contract
        contract = self.contract
        self.warning_range = contract.observation_warning_low, contract.observation_warning_high
        self.space = contract.observation_space_low, contract.observation_space_high
        self.replaced: list[str] = [*before.replaced, before.contract.checksum] if before else []
        del self.replaced[:-_REMEMBERED]
        # As clients get it.
        self.metadata = self.contract.metadata
        if self.contract.state_size:  # a client cannot try the policy itself
            self.metadata["td3.server.memory_kind"] = self.contract._memory_kind
        if before:
            self.metadata[REPLACES] = " ".join(self.replaced)
        self.checksum = checksum_of(self.contract)
        self.contract_json = json.dumps(self.metadata).encode()
        self.retired = _core.Flag()
        self._idle: list[_core.Evaluator] = []

    def step(self, request: Floats) -> tuple[_core.Status, Floats]:
        """One row, as a frame has it. Any thread may call this."""
        reply = np.empty(self.contract.action_size + self.contract.state_size, np.float32)
        try:
            evaluator = self._idle.pop()
        except IndexError:
            evaluator = _core.Evaluator(self.policy._loaded.core)
        status = evaluator.answer(request, reply)
        self._idle.append(evaluator)
        if not status.ok and (error := _core.take_backend_exception()):
            raise error
        return status, reply


def _expect_interchangeable(
    first: _core.Contract, old: _core.Contract, new: _core.Contract
) -> None:
    """Stricter than `swap`, in the order of names: a plain client binds by position."""
    if old.sealed and not new.sealed:  # as a file looks when it is cut short before its contract
        raise PolicyError("it has no contract, unlike the one in use")
    for name in ("observation_size", "action_size", "observation_names", "action_names", "period"):
        if (was := getattr(old, name)) != (now := getattr(new, name)):
            raise PolicyError(
                f"its {name} is {now!r:.200}, not {was!r:.200}. To change that, restart the server"
            )
    if lost := old.extras.keys() - new.extras.keys():
        raise PolicyError(f"it lacks the extras {listing(sorted(lost))}")
    if why := wider_bounds(first, new):  # against the first, so that a narrowing can be undone
        raise PolicyError(f"{why}. To change that, restart the server")


class Model:
    """A name, and the policy that it stands for now."""

    def __init__(self, name: str, policy: Policy) -> None:
        self.name = name
        self.current, self._first = Version(policy), policy.contract
        self.statistics = {transport: _core.Statistics() for transport in TRANSPORTS}
        self.reloads = Counter({"changed": 0, "unchanged": 0, "failed": 0})
        self.path = policy._absolute_path
        self._reloading = threading.Lock()

    def reload(self, needs_checksum: bool = False) -> str | None:
        """Returns why the old policy stays, if the file cannot take its place."""
        with self._reloading:
            old = self.current
            try:
                new = Version(old.policy._reloaded(), old)
                _expect_interchangeable(self._first, old.contract, new.contract)
                if needs_checksum and not new.contract.sealed and new.checksum != old.checksum:
                    raise PolicyError(_UNVERIFIED)
            except (Td3Error, MemoryError) as error:
                self.reloads["failed"] += 1
                log.error("%s was not reloaded: %s", printable(self.name), printable(str(error)))
                return str(error)
            changed = new.checksum != old.checksum
            if changed:
                self.current = new
                old.retired.set()
            self.reloads["changed" if changed else "unchanged"] += 1
            news = "was reloaded" if changed else "is unchanged"
            log.info("%s %s: %s", printable(self.name), news, new.contract.checksum)
            return None


class ModelRepository:
    def __init__(self, sources: Sources) -> None:
        if isinstance(sources, Policy | str | os.PathLike):
            sources = [sources]
        named = sources.items() if isinstance(sources, Mapping) else ((None, s) for s in sources)
        self._models: dict[str, Model] = {}
        for given, source in named:
            policy = source if isinstance(source, Policy) else Policy(source)
            name = policy.path.stem if given is None else given
            if (
                not (isinstance(name, str) and name.strip(".") and name.isprintable())
                or "/" in name
            ):
                raise UsageError(f"a served policy cannot have the name {name!r}")
            if name in self._models:
                raise UsageError(
                    f"{self._models[name].path} and {policy.path} would both be served as "
                    f"{name!r}. Rename one"
                )
            self._models[name] = Model(name, policy)
        if not self._models:
            raise UsageError("there is no policy to serve")

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models.values())

    def find(self, name: object) -> Model:
        """Without a name, the only one."""
        if name is None and len(self._models) == 1:
            return next(iter(self))
        if isinstance(name, str) and name in self._models:
            return self._models[name]
        missing = "" if name is None else f"there is no policy {name!r:.100}: "
        raise PolicyError(f"{missing}name one of the policies {listing(self._models)}")

    def watch(self, stop: threading.Event) -> None:
        """Reloads each file once it has changed and come to rest.

        Polling follows symbolic links, and works on network file systems.
        """
        for model in self:
            if not model.current.contract.sealed:
                log.warning("%s will not follow its file: %s", printable(model.name), _UNVERIFIED)
        tried = {model: model.current.policy._fingerprint for model in self}
        before = dict(tried)
        while not stop.wait(_LOOK_EVERY):
            for model in self:
                now = fingerprint(model.path)
                if now == before[model] != tried[model]:
                    tried[model] = now
                    model.reload(needs_checksum=True)
                before[model] = now
