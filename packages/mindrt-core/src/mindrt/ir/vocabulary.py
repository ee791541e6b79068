"""An attribute that is a long list of words or numbers, which no pass should have to hash or print."""

from functools import cached_property

import numpy as np

from mindrt.ir.dtypes import Array
from mindrt.ir.types import format_type


class Vocabulary:
    """A vector of keys, with what a kernel needs to find their positions. Of equal keys the last counts."""

    def __init__(self, keys: Array) -> None:
        self.keys = keys

    @cached_property
    def positions(self) -> dict[object, int]:
        return {key: position for position, key in enumerate(self.keys.tolist())}

    @cached_property
    def in_order(self) -> tuple[Array, Array]:
        """The distinct keys, rising and with NaN last, and their positions."""
        distinct, from_the_end = np.unique(self.keys[::-1], return_index=True)
        return distinct, (len(self.keys) - 1 - from_the_end).astype(np.int64)

    def __repr__(self) -> str:
        return f"Vocabulary({format_type(self.keys.dtype, self.keys.shape)})"
