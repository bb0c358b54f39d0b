"""Resets some envs of a vector env, and notices if it resets the others too."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from td3_serve._shared.errors import UsageError
from td3_train._arrays import HOST, Flags, Rows

# A noisy sensor's second reading may lie this much nearer to the next one, but not so often.
_NEARER, _TIMES_IN_A_ROW = 4, 8


class _Options(dict[str, Any]):
    """It notes whether anything has looked at the mask."""

    was_read = False

    def __getitem__(self, key: str) -> Any:
        self.was_read |= key == "reset_mask"
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        self.was_read |= key == "reset_mask"
        return super().pop(key, *default)

    def __iter__(self) -> Iterator[str]:
        """With this, `dict(options)` and `**options` go through `__getitem__`."""
        return super().__iter__()

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _ignored() -> UsageError:
    return UsageError(
        "the vector env has its autoreset disabled, but its reset ignores options['reset_mask'], "
        "so episodes that go on would be lost unseen. Reset only the envs in that mask, also "
        "through any wrapper, or use another autoreset_mode"
    )


class MaskedResets:
    def __init__(self, env: Any, read: Callable[[Any], Rows]) -> None:
        self._env, self._read = env, read
        # The envs whose observation a reset of others has changed: which, before it, and after it.
        self._changed: tuple[Flags, Rows, Rows] | None = None
        self._suspicions = 0

    def forget(self) -> None:
        self._changed = None

    def reset(self, ended: Flags, rows: Rows) -> Rows:
        """The rows that the env then gives."""
        options = _Options(reset_mask=ended.copy())
        firsts = self._read(self._env.reset(options=options)[0])
        if not (options.was_read or ended.all()):
            raise _ignored()
        changed = HOST.put((firsts != rows).any(1)) & ~ended
        self._changed = (changed, rows, firsts) if changed.any() else None
        return firsts

    def expect_continued(self, rows: Rows) -> None:
        """A reset may give the others anything. Their next step shows whether it has moved them."""
        if not self._changed:
            return
        (changed, *earlier), self._changed = self._changed, None
        old, new = (HOST.put(abs(rows - each).sum(1))[changed] for each in earlier)
        has_moved = np.mean(_NEARER * new < old) > 0.5
        self._suspicions = self._suspicions + int(changed.sum()) if has_moved else 0
        if self._suspicions >= _TIMES_IN_A_ROW:
            raise _ignored()
