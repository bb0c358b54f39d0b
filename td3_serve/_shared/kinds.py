"""What the usual names of terms and joints mean."""

import re

_NAMES = {
    "joint_position": "joint_pos joint_position joint_positions joint_angles dof_pos",
    "joint_velocity": "joint_vel joint_vel_rel joint_velocity joint_velocities dof_vel",
    "angular_velocity": "gyro gyroscope ang_vel base_ang_vel imu_ang_vel angular_velocity "
    "base_angular_velocity",
    "linear_velocity": "linvel lin_vel base_lin_vel local_linvel linear_velocity "
    "base_linear_velocity",
    "gravity": "gravity projected_gravity proj_gravity gravity_vec gravity_vector",
    "velocity_command": "velocity_command velocity_commands vel_command cmd_vel",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def fits(kind: str, size: int) -> bool:
    return size == 3 or kind in ("unknown", "joint_position", "joint_velocity")


def implied_kind(name: str, size: int) -> str:
    kind = _KINDS.get(name.lower(), "unknown")
    return kind if fits(kind, size) else "unknown"


def plain_name(name: str) -> str:
    """Models of one robot differ in case, in the word "joint", and in calling a wheel a foot."""
    return re.sub(r"_foot$", "_wheel", re.sub(r"^joint_|_joint$", "", name.lower()))
