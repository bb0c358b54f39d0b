"""Whether another policy may take over a control loop that did not ask for it."""

import re

from td3_serve._core import Contract

# Beside a served contract's entries: the checksums that reloads have replaced, between spaces.
REPLACES = "td3.server.replaces"


def wider_bounds(old: Contract, new: Contract) -> str | None:
    """Says where, if `new` allows an action that `old` did not."""
    if old.action_size != new.action_size:
        return None  # which is refused for its own reason
    places = {name: place for place, name in enumerate(new.action_names or ())}
    names, lows, highs = old.action_names, new.action_low, new.action_high
    for i, (low, high) in enumerate(zip(old.action_low, old.action_high, strict=True)):
        place = places.get(names[i], i) if names else i
        if lows[place] < low or highs[place] > high:
            return (
                f"its bounds are wider: action {names[i] if names else i!r} goes from "
                f"{lows[place]!s} to {highs[place]!s}, not from {low!s} to {high!s}"
            )
    return None


def unrelated(old: Contract, new: Contract) -> str | None:
    """Says why, if nothing but their sizes speaks for the two driving the same machine.

    Whether their sizes and names agree is for `swap` to find.
    """
    if (old.observation_size, old.action_size) != (new.observation_size, new.action_size):
        return None
    names = (*(old.observation_names or ()), *(old.action_names or ()))
    if not all(re.fullmatch(r"(obs\.?)?[\d.]*", name) for name in names):
        return None
    was, now = old.source, new.source
    if was.get("env", "unknown") == "unknown":
        return "it has neither names nor an env to show that it is for the same machine"
    for key in ("env", "env_kwargs", "wrappers"):
        if (before := was.get(key)) != (after := now.get(key)):
            return f"it has no names, and its {key} is {after!r:.200}, not {before!r:.200}"
    return None
