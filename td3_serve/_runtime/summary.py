"""What `td3 inspect` reports of a policy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from td3_serve._runtime.guard_summary import guard_summary
from td3_serve._runtime.policy import Policy


def _numbers(values: NDArray[Any]) -> list[float | None] | None:
    """For JSON, which has no infinity: null stands for an open end, or for a list of only those."""
    if not np.isfinite(values).any():
        return None
    return [float(str(value)) if np.isfinite(value) else None for value in values]


def summarise(policy: Policy) -> dict[str, Any]:
    contract = policy.contract
    return {
        "path": str(policy.path),
        "backend": policy.backend,
        "instruction_set": policy.instruction_set,
        "fallback_reason": policy.fallback_reason,
        **policy._tolerances._asdict(),
        "check_error": policy.check_error,
        "layers": policy._loaded.core.layers,
        "guard": guard_summary(contract),
        "contract": {
            "sealed": contract.sealed,
            "format_version": int(float(contract.metadata.get("td3.format_version", 0))) or None,
            "checksum": contract.checksum,
            "observation_size": contract.observation_size,
            "action_size": contract.action_size,
            "state_size": contract.state_size,
            "observation_names": contract.observation_names,
            "observation_terms": {
                name: [place.start, place.stop]
                for name, place in contract.observation_terms.items()
            },
            "observation_low": _numbers(contract.observation_low),
            "observation_high": _numbers(contract.observation_high),
            "observation_warning_low": _numbers(contract.observation_warning_low),
            "observation_warning_high": _numbers(contract.observation_warning_high),
            "observation_space_low": _numbers(contract.observation_space_low),
            "observation_space_high": _numbers(contract.observation_space_high),
            "action_names": contract.action_names,
            "action_low": _numbers(contract.action_low),
            "action_high": _numbers(contract.action_high),
            "safe_action": _numbers(contract.safe_action),
            "extras": {name: _numbers(values) for name, values in contract.extras.items()},
            "observation_kinds": contract.observation_kinds,
            "quaternions": contract.quaternions,
            "action_kinds": contract.action_kinds,
            "legged": contract.is_legged,
            "observation_limit_low": _numbers(contract.observation_limit_low),
            "observation_limit_high": _numbers(contract.observation_limit_high),
            "safe_time": contract.safe_time,
            "safe_extras": {name: _numbers(each) for name, each in contract.safe_extras.items()},
            "period": contract.period,
            "check_vectors": len(contract.check_actions),
            "tolerance": _numbers(contract.tolerance),
            "source": contract.source,
        },
    }
