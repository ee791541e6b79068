"""The memory of dropped results is used again, and never while any view of it lives."""

import numpy as np

from mindrt_cpu import buffers

BYTE = np.dtype(np.uint8)


def test_room_is_lent_again_only_after_its_last_view_is_gone():
    recycler = buffers.Recycler()
    first = recycler.empty((300, 400), BYTE)
    address, corner = first.ctypes.data, memoryview(first.T[1:, 2:])
    del first
    second = recycler.empty((300, 400), BYTE)
    assert address % 64 == 0 and second.ctypes.data != address
    del corner
    assert recycler.empty((301, 400), BYTE).ctypes.data == address


def test_idle_room_is_bounded(monkeypatch):
    monkeypatch.setattr(buffers, "_MOST_KEPT", 1 << 20)
    monkeypatch.setattr(buffers, "_ALWAYS_KEPT", 0)
    recycler = buffers.Recycler()
    results = [recycler.empty((1 << 16,), BYTE) for _ in range(100)]
    results.clear()
    assert sum(map(len, recycler._idle[1 << 16])) == 1 << 20
    larger = recycler.empty((1 << 19,), BYTE)
    assert sum(map(len, recycler._idle[1 << 16])) + larger.size == 1 << 20
