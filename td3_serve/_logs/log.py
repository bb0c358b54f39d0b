"""A log as a table of numbers that is read a piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from td3_serve._logs.left_out import LeftOut
from td3_serve._shared.observation import Doubles

MAX_COLUMNS = 100_000
# A longer name of a column is cut, since matching it would take long.
MAX_NAME = 1000
# Numbers in one piece.
PIECE = 1 << 18
NOT_A_LOG = "not a log. The order is `td3 replay POLICY LOG`"


@dataclass(frozen=True)
class TableLog:
    # Empty where a column has no name.
    columns: Sequence[str]
    # The given columns of all rows, in pieces. A missing value is NaN. The second list of columns
    # follows the first, and in those, whatever is no number is NaN too.
    read: Callable[[Sequence[int], Sequence[int]], Iterator[Doubles]]
    # Per column, where they may differ.
    lengths: Sequence[int] | None = None
    # Whole once all rows are read.
    left_out: LeftOut = field(default_factory=LeftOut)
