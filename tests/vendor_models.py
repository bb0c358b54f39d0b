"""Stand-ins for the vendors' MuJoCo models, and the two orders that a Go2's joints come in."""


def legs(*order):
    return [f"{leg}_{part}_joint" for leg in order for part in ("hip", "thigh", "calf")]


SDK, MENAGERIE = legs("FR", "FL", "RR", "RL"), legs("FL", "FR", "RL", "RR")


def robot(folder, names, motors=None, limit=60):
    """A chain of joints, which go `limit` degrees each way."""
    links = "".join(f'<body><geom size="1"/><joint name="{name}"/>' for name in names)
    motors = "".join(f'<motor joint="{name}"/>' for name in motors or names)
    (path := folder / "robot.xml").write_text(
        f'<mujoco><default><joint range="-{limit} {limit}"/></default><worldbody>{links}'
        f"{'</body>' * len(names)}</worldbody><actuator>{motors}</actuator></mujoco>"
    )
    return path
