"""Reads a padding mask on the host, before anything is launched: which tokens are computed, and where each will lie."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mindrt.ir import Array
from mindrt.program.rows import FindTokens

_LARGE = 1e4
"""The product of two such numbers, as a score of attention, could outweigh a finite mask."""
_FEW = 256
"""Tokens. So short a run would notice the time that numbering them takes."""


class Tokens(NamedTuple):
    """The results of the operator `find_tokens`."""

    positions: Array
    slots: Array
    starts: Array


def _every_token(sentences: int, length: int) -> Tokens:
    positions = np.arange(sentences * length, dtype=np.int64)
    return Tokens(positions, positions.reshape(sentences, length), np.arange(sentences + 1, dtype=np.int64) * length)


_remembered = lru_cache(256)(_every_token)


def find_tokens(rule: FindTokens, mask: Array, *numbers: Array) -> Tokens:
    sentences, length = mask.shape
    if np.count_nonzero(mask) == mask.size or not all((np.abs(array) < _LARGE).all() for array in numbers):
        return (_remembered if mask.size <= _FEW else _every_token)(sentences, length)
    kept = mask == 1
    whole = (kept != (mask != 0)).any(axis=1)
    if rule.keeps_empty:
        whole |= ~kept.any(axis=1)
    if rule.only_ends:
        whole |= (kept[:, 1:] > kept[:, :-1]).any(axis=1)
    for position in rule.read:
        whole |= ~kept[:, position]
    kept[whole] = True
    # The slot of a token that is left out is -1, and there must be a last token for that to name.
    if not kept.any():
        kept[0] = True
    positions = np.flatnonzero(kept).astype(np.int64, copy=False)
    slots = np.full(mask.size, -1, np.int64)
    slots[positions] = np.arange(positions.size)
    starts = np.searchsorted(positions, np.arange(sentences + 1) * length).astype(np.int64, copy=False)
    return Tokens(positions, slots.reshape(mask.shape), starts)
