"""Writes the contract. Its one reader is C++; docs/policy-file.md specifies it."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from td3_serve import _core
from td3_serve._runtime import backends
from td3_serve._shared.errors import PolicyError, UsageError
from td3_serve._shared.observation import Doubles, Floats
from td3_train._exporters.portable import make_portable
from td3_train._exporters.privacy import remove_secrets
from td3_train._exporters.ranges import action_range
from td3_train._exporters.safety import Safety

# Of the action scale: the least tolerance that a file stores, and the most.
_LEAST_TOLERANCE = 1e-5
_MOST_TOLERANCE = 1e-3
_ERROR_MARGIN = 8


@dataclass(frozen=True)
class ContractDraft:
    """None is stored as unknown, or for the bounds as unbounded."""

    observation_names: Sequence[str] | None = None
    observation_terms: Sequence[tuple[str, int]] = ()
    observation_range: tuple[Floats, Floats] | None = None
    action_names: Sequence[str] | None = None
    action_bounds: tuple[Floats, Floats] | None = None
    safe_action: Floats | None = None
    period: float | None = None
    extras: Mapping[str, Floats] = field(default_factory=dict)
    source: Mapping[str, str] = field(default_factory=dict)
    safety: Safety = field(default_factory=Safety)
    # Outside it is a warning. Without one, outside `observation_range` is.
    warning_range: tuple[Floats, Floats] | None = None
    observation_space: tuple[Floats, Floats] | None = None

    @classmethod
    def of(cls, contract: _core.Contract) -> "ContractDraft":
        def known(low: Floats, high: Floats) -> tuple[Floats, Floats] | None:
            return (low, high) if np.isfinite([low, high]).any() else None

        return cls(
            contract.observation_names,
            [
                (name, place.stop - place.start)
                for name, place in contract.observation_terms.items()
            ],
            known(contract.observation_low, contract.observation_high),
            contract.action_names,
            known(contract.action_low, contract.action_high),
            contract.safe_action,
            contract.period,
            contract.extras,
            contract.source,
            Safety.of(contract),
            known(contract.observation_warning_low, contract.observation_warning_high)
            if "td3.observation_warning_low" in contract.metadata
            else None,
            known(contract.observation_space_low, contract.observation_space_high),
        )

    def completed_safety(self, actions: int) -> Safety:
        return self.safety.completed(
            self.observation_terms, self.observation_range, self.extras, actions
        )


def _numbers(values: NDArray[Any]) -> str:
    """In the fewest digits that give the same number back; null for an open end."""

    def text(value: Any) -> str:
        if not np.isfinite(value):
            return "null"
        # Read as float64 first, the shortest float32 text can round to a neighbour.
        return str(value) if values.dtype.type(float(str(value))) == value else repr(float(value))

    return f"[{', '.join(map(text, values.ravel()))}]"


def _names(names: Sequence[str] | None) -> str:
    return json.dumps(list(names), ensure_ascii=False) if names else "unknown"


def port_sizes(model: onnx.ModelProto) -> dict[str, int]:
    ports = [*model.graph.input, *model.graph.output]
    return {port.name: port.type.tensor_type.shape.dim[-1].dim_value for port in ports}


def _saturates(model: onnx.ModelProto, bounds: tuple[Floats, Floats], size: int) -> list[int]:
    """For each action, whether the graph stays within its bounds also without its clips."""
    low, high = action_range(model, size, with_clips=False)
    slack = 1e-6 * np.abs(np.nan_to_num([low, high], posinf=0, neginf=0)).max(0)
    is_inside = (low >= bounds[0] - slack) & (high <= bounds[1] + slack)
    return [int(each) for each in is_inside & np.isfinite(high - low)]


def _safety_entries(draft: ContractDraft, safe: Floats) -> dict[str, str]:
    safety = draft.completed_safety(len(safe))
    for i in np.flatnonzero(np.equal(safety.action_kinds or [], "delta") & (safe != 0)):
        raise UsageError(
            f"action {i} is a delta, so its safe action must be 0, and its bounds must allow that"
        )
    entries = safety.entries()
    entries |= {f"safe_extras.{key}": _numbers(each) for key, each in safety.safe_extras.items()}
    for side, ends in zip(("low", "high"), safety.limits or (), strict=False):
        entries[f"observation_limit_{side}"] = _numbers(ends)
    return entries


def _entries(draft: ContractDraft, model: onnx.ModelProto) -> dict[str, str]:
    sizes = port_sizes(model)
    seen, bounds = draft.observation_range, draft.action_bounds
    zero = np.zeros(sizes["actions"], np.float32)
    safe = zero if draft.safe_action is None else draft.safe_action
    safe = np.clip(safe, *bounds) if bounds else safe
    entries = {
        **_safety_entries(draft, safe),
        "observation_size": str(sizes["obs"]),
        "action_size": str(sizes["actions"]),
        "state_size": str(sizes.get("state_in", 0)),
        "observation_names": _names(draft.observation_names),
        "observation_low": _numbers(seen[0]) if seen else "unknown",
        "observation_high": _numbers(seen[1]) if seen else "unknown",
        "action_names": _names(draft.action_names),
        "action_low": _numbers(bounds[0]) if bounds else "unbounded",
        "action_high": _numbers(bounds[1]) if bounds else "unbounded",
        "safe_action": _numbers(safe),
        "period": "unknown" if draft.period is None else repr(float(draft.period)),
        **{f"extras.{key}": _numbers(values) for key, values in draft.extras.items()},
        **{f"source.{key}": value for key, value in draft.source.items()},
    }
    for name, ends in (("warning", draft.warning_range), ("space", draft.observation_space)):
        for side, end in zip(("low", "high"), ends or (), strict=False):
            entries[f"observation_{name}_{side}"] = _numbers(end)
    if bounds:
        entries["action_saturates"] = json.dumps(_saturates(model, bounds, len(safe)))
    if draft.observation_terms:
        entries["observation_terms"] = _names([name for name, _ in draft.observation_terms])
        entries["observation_term_sizes"] = json.dumps([n for _, n in draft.observation_terms])
    return {f"td3.{key}": value for key, value in entries.items()}


def read_entries(model: onnx.ModelProto) -> dict[str, str]:
    return {
        entry.key: entry.value for entry in model.metadata_props if entry.key.startswith("td3.")
    }


def write_entries(model: onnx.ModelProto, entries: Mapping[str, str]) -> None:
    """Replace the model's contract, with a checksum to match. Other metadata stays."""
    others = [(e.key, e.value) for e in model.metadata_props if not e.key.startswith("td3.")]
    del model.metadata_props[:]
    checksum = _core.checksum(_core.canonical_form(model.SerializeToString()), entries)
    for key, value in [*others, *{**entries, "td3.checksum": checksum}.items()]:
        model.metadata_props.add(key=key, value=value)


def _float32_error(model: bytes, observations: Floats, actions: Doubles) -> Doubles:
    """Per action, the most that any float32 back end at hand differs by."""
    error = np.zeros(actions.shape[1])
    for backend in ("auto", "onnxruntime"):
        core = backends.load(model, backend).core
        evaluator = _core.Evaluator(core)
        reply = np.zeros(len(error) + core.contract.state_size, np.float32)
        for observation, expected in zip(observations, actions, strict=True):
            status = evaluator.answer(np.concatenate([observation, reply[len(error) :]]), reply)
            if not status.ok:
                cause = _core.take_backend_exception() or status.fault.name
                raise PolicyError(f"the policy fails on ordinary observations: {cause}")
            error = np.maximum(error, np.abs(reply[: len(error)] - expected))
    return error


def _action_scale(bounds: tuple[Floats, Floats] | None, actions: Doubles) -> Doubles:
    """Half of each action's range; where it has none, the largest that any action became."""
    typical = np.full(actions.shape[1], max(np.abs(actions).max(), 1e-3))
    if bounds is None:
        return typical
    half_range = (bounds[1].astype(np.float64) - bounds[0]) / 2
    return np.where(np.isfinite(half_range) & (half_range > 0), half_range, typical)


def _round_up(values: Doubles) -> Doubles:
    """To two digits, so that the last bits of a measured error do not change the file."""
    unit = 10.0 ** (np.floor(np.log10(values)) - 1)
    return np.array([float(f"{value:.2g}") for value in np.ceil(values / unit - 1e-6) * unit])


def seal(
    model: onnx.ModelProto,
    draft: ContractDraft,
    observations: Floats,
    actions: Doubles,
    rows: int,
    keep: Collection[str] = (),
) -> onnx.ModelProto:
    """Give `model` its contract. `actions` are the source's in float64, as one episode.

    All of them measure the float32 error, and the first `rows` become the check vectors.
    The file gets the lowest opset that it needs, and no secret but those named in `keep`.
    """
    if not np.isfinite(actions).all():
        raise PolicyError("the source computes NaN or infinity for ordinary observations")
    make_portable(model)
    entries = remove_secrets(model, _entries(draft, model), keep) | {
        "td3.check.observations": _numbers(observations[:rows]),
        # Twelve digits: the last bits of a float64 product differ from machine to machine.
        "td3.check.actions": json.dumps([float(f"{a:.12g}") for a in actions[:rows].ravel()]),
        "td3.check.tolerance": _numbers(np.full(actions.shape[1], 1e300)),
    }
    write_entries(model, entries)
    try:
        needed = _ERROR_MARGIN * _float32_error(model.SerializeToString(), observations, actions)
    except _core.Error as error:
        raise PolicyError(f"this cannot become a policy file: {error}") from None

    scale = _action_scale(draft.action_bounds, actions)
    for i in np.flatnonzero(needed > _MOST_TOLERANCE * scale):
        raise PolicyError(
            f"in float32, action {i} is off by up to {needed[i] / _ERROR_MARGIN:.3g}, which needs "
            f"a tolerance above {_MOST_TOLERANCE:g} of its scale ({scale[i]:.3g}). The usual "
            "causes are observations with a large mean (train with normalize_observations=auto), "
            "very large weights, or narrow bounds far from zero"
        )
    tolerance = _round_up(np.maximum(needed, _LEAST_TOLERANCE * scale))
    write_entries(model, entries | {"td3.check.tolerance": _numbers(tolerance)})
    return model
