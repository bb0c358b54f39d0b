"""A policy as one C header, made from the same plan as the native runner."""

import re
from dataclasses import dataclass
from importlib.resources import files
from string import Template

import numpy as np
import onnx

from td3_serve import _core
from td3_serve._shared.errors import PolicyError, UsageError
from td3_train._exporters.c_plan import CProgram, Tables, literal
from td3_train._exporters.header_guard import guard_bytes, guard_tables

# Two processors may round an int8 layer's input to neighbouring numbers. Those have 64 times as
# many steps as the weights, so that makes up far less than this share of the whole error.
_INPUT_ROUNDING = 1 / 8


@dataclass(frozen=True)
class CHeader:
    text: str
    constant_bytes: int
    runner_bytes: int
    # The most that an action was off in the trials of int8 weights, if it has those.
    int8_error: float | None


def prefix_from(stem: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", stem, flags=re.ASCII)


def _text(name: str) -> str:
    """A string literal. All but plain characters are octal, so that no name can end it."""
    plain = (
        chr(byte) if re.match(rb"[\w .-]", bytes([byte])) else f"\\{byte:03o}"
        for byte in name.encode()
    )
    return f'"{"".join(plain)}"'


def _contract_tables(contract: _core.Contract, tables: Tables) -> None:
    lists = {
        "observation": contract.observation_names,
        "action": contract.action_names,
        "extra": list(contract.extras),
    }
    for kind, names in lists.items():
        if names:
            tables.declare(f"{kind}_names", "const char *const", list(map(_text, names)))
            tables.bytes += sum(len(name.encode()) + 1 for name in names)
    if contract.extras:
        tables.floats(list(contract.extras.values()), "extras")
    largest = np.finfo(np.float32).max  # which -ffast-math understands, unlike infinity
    tables.floats(np.maximum(contract.action_low, -largest), "action_low")
    tables.floats(np.minimum(contract.action_high, largest), "action_high")
    tables.floats(contract.safe_action, "safe_action")
    for name in ("warning_low", "warning_high", "space_low", "space_high"):
        ends = getattr(contract, f"observation_{name}")
        tables.floats(np.clip(ends, -largest, largest), name)
    tables.floats(contract.check_observations, "check_observations")


def _check_tables(contract: _core.Contract, int8: _core.Policy | None, tables: Tables) -> None:
    """With int8 weights, the self-test expects the actions that the runner has with them."""
    actions, tolerance = contract.check_actions.copy(), contract.tolerance
    if int8:
        evaluator, size = _core.Evaluator(int8), contract.action_size
        reply = np.zeros(size + contract.state_size, np.float32)
        for action, observation in zip(actions, contract.check_observations, strict=True):
            evaluator.answer(np.concatenate([observation, reply[size:]]), reply)
            action[:] = reply[:size]
        tolerance = tolerance + _INPUT_ROUNDING * int8.check_error
    tables.floats(actions, "check_actions")
    tables.floats(tolerance, "check_tolerance")


def to_header(model: onnx.ModelProto, prefix: str, int8_tolerance: float | None = None) -> CHeader:
    """`model` is a sealed policy."""
    if not re.fullmatch(r"[A-Za-z_]\w*", prefix, re.ASCII):
        raise UsageError(f"the prefix must be a C name of letters, digits and _, unlike {prefix!r}")
    file = _core.PolicyFile(model.SerializeToString())
    try:
        plan = file.plan(int8_tolerance)
    except _core.Unsupported as error:
        raise UsageError(f"a header has only the native operators, and {error}") from None
    except _core.Error as error:
        raise PolicyError(str(error)) from None
    int8 = None if int8_tolerance is None else file.load_native("", None, int8_tolerance)
    contract = file.contract(plan["sizes"][plan["action"]])
    tables = Tables()
    _contract_tables(contract, tables)
    _check_tables(contract, int8, tables)
    program = CProgram(plan, tables)
    state_room = max(contract.state_size, 1)  # C has no empty arrays
    numbers = guard_tables(contract, tables)
    header, guard = (
        files(__package__).joinpath(f"{n}.h.in").read_text() for n in ("header", "guard")
    )
    text = Template(header.replace("$guard_code", guard.rstrip())).substitute(
        numbers,
        PREFIX=prefix.upper(),
        checksum=contract.checksum,
        # Two policies under one prefix then clash, where a common guard would hide the second.
        guard=f"TD3_{prefix}_{contract.checksum.partition(':')[2]}{'_INT8' * bool(int8)}_H",
        observations=contract.observation_size,
        actions=contract.action_size,
        state=contract.state_size,
        state_room=state_room,
        work=program.work_size,
        whole=program.whole_size,
        period=literal(contract.period or 0),
        has_space=int(
            np.isfinite([contract.observation_space_low, contract.observation_space_high]).any()
        ),
        rows=len(contract.check_actions),
        tables="\n".join(tables.declarations),
        helpers="\n".join(program.helpers.values()),
        program="\n".join(f"  {line}" for line in program.lines),
        action=program.action,
        next_state=program.next_state,
    )
    runner_bytes = 4 * (state_room + program.work_size) + guard_bytes(contract, numbers)
    runner_bytes += -(-program.whole_size // 2) * 4
    seen = int8.check_error if int8 else None
    return CHeader(text.replace("@", prefix), tables.bytes, runner_bytes, seen)
