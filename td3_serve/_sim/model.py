"""A robot's MuJoCo model, and its joints by name."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from td3_serve._shared.errors import UsageError
from td3_serve._shared.kinds import plain_name
from td3_serve._shared.libraries import require

require("mujoco")
import mujoco  # noqa: E402

_SCALAR_JOINTS = (int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE))


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """MuJoCo would print them, and leave a MUJOCO_LOG.TXT in the working folder."""
    before = mujoco.get_mju_user_warning()
    messages: list[str] = []
    mujoco.set_mju_user_warning(messages.append)
    try:
        yield messages
    finally:
        mujoco.set_mju_user_warning(before)


@contextmanager
def errors_of(path: Path) -> Iterator[None]:
    """MuJoCo's, in reading or compiling a model."""
    if not path.is_file():
        raise UsageError(f"{path} is no file. Name a MuJoCo model")
    try:
        with collecting_warnings():
            yield
    except UsageError:
        raise
    except (ValueError, mujoco.FatalError) as error:
        raise UsageError(f"MuJoCo cannot load {path}: {' '.join(str(error).split())}") from None


def load_model(path: Path) -> Any:
    with errors_of(path):
        return mujoco.MjModel.from_xml_path(str(path))


def joints(model: Any) -> list[int]:
    """Its hinges and slides, in the order of `qpos`."""
    return [i for i, kind in enumerate(model.jnt_type.tolist()) if kind in _SCALAR_JOINTS]


def driven_joints(model: Any) -> dict[int, int]:
    """The joint of each actuator that drives one, in the order of `ctrl`."""
    kinds = int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)
    types, targets = model.actuator_trntype.tolist(), model.actuator_trnid[:, 0].tolist()
    scalar = set(joints(model))
    return {i: joint for i, joint in enumerate(targets) if types[i] in kinds and joint in scalar}


def joint_name(model: Any, joint: int) -> str:
    return str(model.joint(joint).name or f"#{joint}")


def joint_range(model: Any, joint: int) -> tuple[float, float]:
    low, high = model.jnt_range[joint] if model.jnt_limited[joint] else (-math.inf, math.inf)
    return low, high


def find_joint(model: Any, name: str) -> int | None:
    """By its own name, or else by that of its actuator. None unless exactly one fits."""
    own = [(model.joint(i).name, i) for i in joints(model)]
    actuators = [(model.actuator(i).name, joint) for i, joint in driven_joints(model).items()]
    for named in (own, actuators):
        for form in (str, plain_name):
            if found := {joint for other, joint in named if form(other) == form(name)}:
                return found.pop() if len(found) == 1 else None
    return None
