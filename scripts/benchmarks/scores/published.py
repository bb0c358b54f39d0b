"""Other people's figures. docs/scores.md names their sources."""

_TASKS = "HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid"


def _by_task(*returns: int) -> dict[str, int]:
    return dict(zip(_TASKS, returns, strict=False))


# Mean returns, by steps and who. None is on a -v5 env.
PUBLISHED = {
    100_000: {
        "TD3's authors": _by_task(5514, 660, 770, 586),
        "MR.Q": _by_task(7873, 2249, 3127, 2801),
        "XQC": _by_task(8597, 2828, 3612, 3018, 3265),
        "FlashSAC": _by_task(9815, 2121, 3299, 3196, 6138),
    },
    300_000: {
        "TD3's authors": _by_task(7697, 2410, 3336, 1954),
        "Replication": _by_task(7316, 733, 1542, 3230),
        "TD7": _by_task(15031, 2948, 5379, 6171),
    },
}


def task_of(env: str) -> str:
    return env.partition("-")[0]
