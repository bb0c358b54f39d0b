"""The part of the contract that the guard acts on: kinds, limits, and what a latch does."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from td3_serve import _core
from td3_serve._shared.kinds import implied_kind
from td3_serve._shared.observation import Floats


def is_command(name: str, size: int, kind: str | None = None) -> bool:
    """Whether it is a velocity command, in a policy that walks."""
    is_bare = name in ("command", "commands") and size == 3
    return (kind or implied_kind(name, size)) == "velocity_command" or (is_bare and not kind)


def implied_action_kinds(extras: Mapping[str, Floats], size: int, is_pose: bool) -> list[str]:
    """`is_pose` says that the action's offset is a pose. A wheel has gains, but no stiffness."""
    has_damping = any(map(_core.is_damping, extras))
    stiffness = next((extras[n] for n in extras if has_damping and _core.is_stiffness(n)), None)
    is_position = np.full(size, is_pose) if stiffness is None else stiffness > 0
    return ["joint_position" if each else "unknown" for each in is_position]


@dataclass(frozen=True)
class Safety:
    """What is not stated here is implied by names and gains, or left to the guard's defaults."""

    term_kinds: Mapping[str, str] = field(default_factory=dict)
    action_kinds: Sequence[str] | None = None
    # Infinite where none is stated. The largest float states that there is none.
    limits: tuple[Floats, Floats] | None = None
    max_tilt: Mapping[str, float] = field(default_factory=dict)
    frozen_after: Mapping[str, float] = field(default_factory=dict)
    safe_time: float | None = None
    safe_extras: Mapping[str, Floats] = field(default_factory=dict)
    # The order of each gravity term that is given as a quaternion.
    quaternions: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, contract: _core.Contract) -> "Safety":
        limits = contract.observation_limit_low, contract.observation_limit_high
        unknown = dict.fromkeys(contract.observation_terms, "unknown")
        has_kinds = "td3.observation_term_kinds" in contract.metadata
        return cls(
            unknown | contract.observation_kinds if has_kinds else {},
            contract.action_kinds if "td3.action_kinds" in contract.metadata else None,
            limits if np.isfinite(limits).any() else None,
            contract.max_tilt,
            contract.frozen_after,
            contract.safe_time,
            contract.safe_extras,
            contract.quaternions,
        )

    def completed(
        self,
        terms: Sequence[tuple[str, int]],
        seen: tuple[Floats, Floats] | None,
        extras: Mapping[str, Floats],
        actions: int,
    ) -> "Safety":
        """With all kinds. `seen` is the range of the observation."""
        kinds, start = {}, 0
        for name, size in terms:
            kinds[name] = implied_kind(name, size)
            ends = np.abs(seen)[:, start : start + size] if seen else np.zeros(0)
            if kinds[name] == "gravity" and (ends[np.isfinite(ends)] > 2).any():
                kinds[name] = "unknown"  # it is an acceleration, and no direction
            start += size
        action_kinds = self.action_kinds or implied_action_kinds(extras, actions, False)
        whole = replace(self, term_kinds=kinds | dict(self.term_kinds), action_kinds=action_kinds)
        # An arm's or a drone's command may be a position.
        commands = [name for name, size in terms if is_command(name, size)]
        kinds |= dict.fromkeys(commands if whole.is_legged else (), "velocity_command")
        return replace(whole, term_kinds=kinds | dict(self.term_kinds))

    @property
    def is_legged(self) -> bool:
        """As td3::Contract::is_legged."""
        joints = set(self.action_kinds or ()) - {"gripper"}
        return joints == {"joint_position"} and "gravity" in self.term_kinds.values()

    @property
    def format_version(self) -> int:
        """A reader of version 1 would run such a policy without its safety, and not say so."""
        stated = self.limits, self.max_tilt, self.frozen_after, self.safe_extras
        is_special = not {"delta", "gripper"}.isdisjoint(self.action_kinds or ())
        return 2 if self.is_legged or is_special or any(stated) or self.safe_time is not None else 1

    def entries(self) -> dict[str, str]:
        """Of a completed one. Lists of floats are left to the contract's writer."""
        entries = {"format_version": str(self.format_version)}
        entries["action_kinds"] = json.dumps(list(self.action_kinds or ()))
        if self.term_kinds:
            entries["observation_term_kinds"] = json.dumps(list(self.term_kinds.values()))
        for key, numbers in (("max_tilt", self.max_tilt), ("frozen_after", self.frozen_after)):
            if numbers:  # JSON has no infinity, so 0 stands for it
                values = [
                    0 if numbers.get(n) == np.inf else numbers.get(n) for n in self.term_kinds
                ]
                entries[f"observation_term_{key}"] = json.dumps(values)
        if self.quaternions:
            orders = [self.quaternions.get(name, "none") for name in self.term_kinds]
            entries["observation_term_quaternions"] = json.dumps(orders)
        if self.safe_time is not None:
            entries["safe_time"] = repr(float(self.safe_time))
        return entries
