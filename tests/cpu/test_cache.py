"""The kernel cache on disk: a hit compiles nothing, and nothing that is wrong with it reaches the user."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from mindrt import operators as op
from mindrt_cpu.native import jit
from mindrt_cpu.native.cache import DiskCache
from mindrt_cpu.native.jit import assembly, write_routine
from mindrt_cpu.native.pool import Work
from mindrt_cpu.native.residence import release_llvm
from mindrt_cpu.native.target import host_target
from tests.cpu.direct import Map, buffer, mapped, record, run
from tests.cpu.guarded import check


@pytest.fixture
def compilations(monkeypatch):
    """Runs a kernel as a new process would, and tells how many compilations that took."""

    def count(cache, target=None):
        monkeypatch.setattr(jit, "_loaded", type(jit._loaded)())
        compiler = jit.Compiler(target or host_target(), cache)
        x = np.arange(5, dtype=np.float32)
        result = np.empty_like(x)
        run(record(Map("double", 5, buffer(0, x.dtype), buffer(1, x.dtype)), compiler=compiler), x, result, threads=1)
        np.testing.assert_array_equal(result, x * 2)
        return compiler.compilations

    return count


def test_a_warm_cache_does_not_even_write_the_code(tmp_path, compilations, monkeypatch):
    cache = DiskCache(tmp_path / "kernels")
    assert compilations(cache) > 0
    assert cache.directory.stat().st_mode & 0o077 == 0
    monkeypatch.setattr(jit.Code, "source", None)
    assert compilations(cache) == 0


def test_another_target_misses(tmp_path, compilations):
    cache = DiskCache(tmp_path / "kernels")
    assert compilations(cache, host_target("avx2")) == compilations(cache, host_target("neon")) > 0


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"\xcc" + data[-8:]])
def test_each_damaged_file_is_rebuilt(tmp_path, compilations, damage):
    cache = DiskCache(tmp_path / "kernels")
    compilations(cache)
    for file in sorted(cache.directory.iterdir()):
        file.write_bytes(damage(file.read_bytes()))
        assert compilations(cache) > 0
    assert compilations(cache) == 0


def test_a_cache_that_cannot_be_made_is_done_without(tmp_path, compilations):
    (tmp_path / "file").touch()
    assert compilations(DiskCache(tmp_path / "file" / "kernels")) > 0


def test_files_that_others_could_write_are_not_run(tmp_path):
    cache = DiskCache(tmp_path / "kernels")
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    cache.directory.chmod(0o777)
    assert cache.read("key") is None


def test_the_cache_is_bounded(tmp_path):
    cache = DiskCache(tmp_path / "kernels", most_files=8)
    for number in range(30):
        cache.write(f"key{number}", b"code")
        assert len(list(cache.directory.iterdir())) <= 8
    assert cache.read("key29") == b"code"


def test_the_environment_moves_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MINDRT_CACHE_DIR", str(tmp_path))
    assert DiskCache.for_user().directory.parent == tmp_path


def test_code_outlives_its_place_in_the_table(monkeypatch):
    monkeypatch.setattr(jit, "_loaded", type(jit._loaded)())
    monkeypatch.setattr(jit, "_MOST_LOADED", 1)
    x = np.arange(5000, dtype=np.float32)
    np.testing.assert_array_equal(mapped("double", x), x * 2)
    assert len(jit._loaded) == 1


def test_code_for_a_multiple_of_the_vector_is_not_reused_for_other_sizes():
    check(op.negative, "float32[n, 32]", examples=3)
    check(op.negative, "float32[n]")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_llvm_leaves_resident_memory_and_still_compiles():
    def resident():
        listing = Path("/proc/self/smaps").read_text(errors="replace")
        return sum(map(int, re.findall(r"r-xp .*libllvmlite.*\n(?:[A-Z].*\n)*?Rss: +(\d+)", listing)))

    assembly(write_routine(Work(), host_target(), str))
    before = resident()
    release_llvm()
    assert resident() < before / 4
    assert "pthread_cond_wait" in assembly(write_routine(Work(), host_target(), str))
