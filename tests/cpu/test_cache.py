"""The kernel cache on disk: a hit compiles nothing, and nothing that is wrong with it reaches the user."""

import os
import re
import subprocess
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


CROWD = """
import os, sys, threading
import numpy as np
import mindrt
from mindrt import operators as op
from mindrt_cpu.native import jit
from tests.cpu.guarded import graph_of

def serve(function=op.absolute):
    x = np.arange(-50000, 50000, dtype=np.float32)
    result = mindrt.load(graph_of(function, "float32[n]")).run({"input_0": x})["output_0"]
    assert (result == getattr(np, function.name)(x)).all()

def damage_and_serve(finished):
    folder = os.path.join(os.environ["MINDRT_CACHE_DIR"], "cpu-kernels")
    while not finished.is_set():
        for name in os.listdir(folder):
            if name.startswith("mindrt_"):
                os.truncate(os.path.join(folder, name), 100)
        serve()
        with jit._lock:
            jit._loaded.clear()

serve(op.negative)
finished = threading.Event()
busy = threading.Thread(target=damage_and_serve, args=(finished,))
busy.start()
children = []
for _ in range(4):
    children.append(os.fork())
    if not children[-1]:
        for function in (op.sign, op.absolute, op.floor):
            serve(function)
        os._exit(0)
statuses = [os.waitpid(child, 0)[1] for child in children]
finished.set()
busy.join()
sys.exit(any(statuses))
"""


@pytest.mark.slow
def test_children_forked_amid_compiling_share_a_cache_that_is_being_damaged(tmp_path, pytestconfig):
    environment = {**os.environ, "MINDRT_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-W", "ignore", "-c", CROWD]
    ended = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, timeout=120, check=False
    )
    assert (ended.returncode, ended.stderr) == (0, b"")
