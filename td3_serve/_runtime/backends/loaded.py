"""What a back end makes of a file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from td3_serve import _core
from td3_serve._shared.observation import Floats

if TYPE_CHECKING:
    from td3_serve._runtime.tensors import Fill

# Fills the actions and next states from the observations and states.
RunBatch = Callable[[Floats, Floats, Floats, Floats], None]


@dataclass(frozen=True)
class Loaded:
    backend: str
    core: _core.Policy
    # Only where one call on a whole batch beats a call per row.
    run_batch: RunBatch | None = None
    # For batches that are on the GPU. They need torch, so it is only called for the first one.
    make_fill: "Callable[[], Fill] | None" = None
    fallback_reason: str | None = None


def row_by_row(run: Callable[..., None]) -> Callable[..., None]:
    """For a graph that only works at a batch of one."""

    def run_each(*arrays: Any) -> None:
        for i in range(len(arrays[0])):
            run(*(array[i : i + 1] for array in arrays))

    return run_each
