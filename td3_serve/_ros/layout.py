"""What a policy takes and gives, as far as topics have to know it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from td3_serve import _core
from td3_serve._shared.errors import UsageError

# The name of the actions in `--topic`, and that of an observation which has no terms.
ACTION, WHOLE = "action", "observation"


@dataclass(frozen=True)
class PolicyTerm:
    name: str
    kind: str
    place: slice
    # Its elements' names, without its own. None if they are only numbered.
    joints: Sequence[str] | None
    # The order, if a gravity term is taken as a quaternion.
    quaternion: str | None = None

    @property
    def size(self) -> int:
        return int(self.place.stop - self.place.start)


def terms_of(
    places: Mapping[str, slice],
    size: int,
    names: Sequence[str] | None,
    kinds: Mapping[str, str],
    quaternions: Mapping[str, str],
) -> list[PolicyTerm]:
    terms = []
    for name, place in (places or {WHOLE: slice(0, size)}).items():
        own = [each.removeprefix(f"{name}.") for each in (names or ())[place]]
        joints = None if all(each.isdigit() or each == name for each in own) else own
        terms.append(
            PolicyTerm(name, kinds.get(name, "unknown"), place, joints, quaternions.get(name))
        )
    return terms


@dataclass(frozen=True)
class PolicyLayout:
    terms: Sequence[PolicyTerm]
    action_names: Sequence[str] | None
    action_kinds: Sequence[str]
    period: float

    @classmethod
    def of(cls, contract: _core.Contract) -> Self:
        if not contract.period:
            raise UsageError(
                "the policy has no period, so it is not known how often it runs. Give `period` "
                "in its spec, or in its run's settings"
            )
        terms = terms_of(
            contract.observation_terms,
            contract.observation_size,
            contract.observation_names,
            contract.observation_kinds,
            contract.quaternions,
        )
        kinds = contract.action_kinds or ["unknown"] * contract.action_size
        return cls(terms, contract.action_names, kinds, contract.period)

    @property
    def size(self) -> int:
        return sum(term.size for term in self.terms)

    @property
    def usual_max_age(self) -> float:
        """Seconds. It lets a sensor that is as slow as the policy lose one message."""
        return max(3 * self.period, 0.05)
