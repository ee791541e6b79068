"""The one attribute that changes as a graph runs."""

import itertools
import os
import struct


class Seeds:
    """The seeds of one node's launches: a kernel takes the next each time. With a `seed`, the series repeats."""

    def __init__(self, seed: float | None = None) -> None:
        self.seed = seed
        self._launches = itertools.count()

    def next(self) -> int:
        """A number below 2**63."""
        if self.seed is None:
            # Asking the system each time keeps forked processes from drawing alike.
            return int.from_bytes(os.urandom(8)) >> 1
        return (int.from_bytes(struct.pack(">d", self.seed)) + next(self._launches)) % 2**63

    def __repr__(self) -> str:
        return f"Seeds({self.seed})"
