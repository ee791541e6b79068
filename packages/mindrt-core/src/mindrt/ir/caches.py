"""What a signature says of the inputs that a state can extend where they lie."""

from typing import NamedTuple

from mindrt.ir.expressions import Dim

FILLED = "the filled rows of the caches"
"""An input of a program with rooms: for each sequence of each revised cache, the row from which all are zero."""
MARKS = "the marks of the caches"
"""An output of such a program: where each of those sequences was to be continued, and then each such cache's length."""

OUTGROWN = "the cache has outgrown its room"
"""How such a program refuses data that ask for a longer cache than the shapes of the inputs foretold."""


class Cache(NamedTuple):
    """An input, and an output that is that input with some new rows."""

    input: str
    output: str
    axis: int
    added: Dim
    """How many rows a run adds. The shapes of the inputs decide it."""
    revised: bool
    """Whether the data say where each sequence ends, and zeros follow. Otherwise the new rows follow all the old."""

    @property
    def room(self) -> str:
        """The name of its buffer among the inputs of a program with rooms."""
        return f"the room of {self.input}"
