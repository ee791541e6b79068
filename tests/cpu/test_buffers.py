"""The memory of dropped results is used again, and never while any view of it lives."""

import numpy as np

from mindrt_cpu import buffers

BYTE = np.dtype(np.uint8)


def kept(recycler):
    return sum(len(block.memory) for block in recycler._blocks.values())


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
    assert kept(recycler) == 1 << 20
    larger = recycler.empty((1 << 19,), BYTE)
    assert kept(recycler) == 1 << 20
    assert len(recycler._idle[1 << 16]) <= 8
    del larger
    recycler.empty((1 << 21,), BYTE)
    assert kept(recycler) <= 1 << 20


def test_results_that_are_kept_do_not_end_the_recycling(monkeypatch):
    monkeypatch.setattr(buffers, "_MOST_KEPT", 1 << 20)
    recycler = buffers.Recycler()
    results = [recycler.empty((1 << 16,), BYTE) for _ in range(100)]
    recycler.empty((1 << 16,), BYTE)
    allocated = recycler._allocated
    results.append(recycler.empty((1 << 16,), BYTE))
    assert recycler._allocated == allocated
    assert len({result.ctypes.data for result in results}) == len(results)
