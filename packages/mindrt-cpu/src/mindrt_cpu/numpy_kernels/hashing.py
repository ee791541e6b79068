"""MurmurHash3 in its form of 32 bits, by which scikit-learn's FeatureHasher finds a word's column."""

import struct

from mindrt.backend import RunControl

_MASK = 2**32 - 1
_WORDS_BETWEEN_CHECKS = 1 << 14


def murmur3(data: bytes, seed: int, control: RunControl) -> int:
    whole = len(data) - len(data) % 4
    state = seed
    for count, (word,) in enumerate(struct.iter_unpack("<I", data[:whole])):
        if not count % _WORDS_BETWEEN_CHECKS:
            control.check()
        state = (_rotated(state ^ _scrambled(word), 13) * 5 + 0xE6546B64) & _MASK
    state ^= _scrambled(int.from_bytes(data[whole:], "little")) ^ (len(data) & _MASK)
    state = (state ^ state >> 16) * 0x85EBCA6B & _MASK
    state = (state ^ state >> 13) * 0xC2B2AE35 & _MASK
    return state ^ state >> 16


def _scrambled(word: int) -> int:
    return _rotated(word * 0xCC9E2D51 & _MASK, 15) * 0x1B873593 & _MASK


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & _MASK
