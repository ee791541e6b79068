"""The kernel cache on disk: a hit compiles nothing, and nothing that is wrong with it reaches the user."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from mindrt import operators as op
from mindrt_cpu.native import jit
from mindrt_cpu.native.cache import DiskCache
from mindrt_cpu.native.jit import assembly, write_routine
from mindrt_cpu.native.pool import Work
from mindrt_cpu.native.residence import release_llvm
from mindrt_cpu.runtime.host import host_target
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


@pytest.mark.parametrize("folder", ["file", "file/kernels"])
def test_a_cache_that_cannot_be_made_is_done_without_and_reported_once(tmp_path, compilations, caplog, folder):
    (tmp_path / "file").touch()
    assert compilations(DiskCache(tmp_path / folder)) > 1
    (message,) = caplog.messages
    assert repr(str(tmp_path / folder)) in message


@pytest.mark.skipif(sys.platform == "win32", reason="has no modes")
@pytest.mark.parametrize("opened", [".", "key"])
def test_files_that_others_could_write_are_not_run(tmp_path, caplog, opened):
    cache = DiskCache(tmp_path / "kernels")
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    (cache.directory / opened).chmod(0o775)
    assert cache.read("key") is cache.read("key") is None
    (message,) = caplog.messages
    assert "other users can write" in message and "775" in message


@pytest.fixture
def public_folder():
    if sys.platform == "win32" or os.geteuid() != 0:
        pytest.skip("only root can become another user")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@contextmanager
def as_user(user):
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def test_what_root_compiled_serves_another_user(public_folder, compilations, caplog):
    cache = DiskCache(public_folder / "mindrt" / "kernels")
    assert compilations(cache) > 0
    with as_user(1234):
        assert compilations(cache) == 0
        assert not caplog.messages
        assert compilations(cache, host_target("neon" if host_target().lanes > 4 else "avx2")) > 0
    (message,) = caplog.messages
    assert "cannot take new kernels" in message and "Permission denied" in message


def test_what_another_user_compiled_is_private_and_refused(public_folder, caplog):
    os.chown(public_folder, 1234, -1)
    cache = DiskCache(public_folder / "kernels")
    with as_user(1234):
        cache.write("key", b"code")
        assert cache.read("key") == b"code"
    assert cache.directory.stat().st_mode & 0o077 == 0
    assert cache.read("key") is None
    assert "belongs to user 1234" in caplog.text


KILLED_WRITER = """
import pathlib, resource, signal, sys
from mindrt_cpu.native.cache import DiskCache

signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
DiskCache(pathlib.Path(sys.argv[1])).write("key", bytes(1000))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_writer_that_is_killed_leaves_only_a_miss(tmp_path):
    cache = DiskCache(tmp_path / "kernels")
    assert subprocess.run([sys.executable, "-B", "-c", KILLED_WRITER, cache.directory]).returncode < 0
    assert cache.read("key") is None
    cache.write("key", bytes(1000))
    assert (cache.read("key"), os.listdir(cache.directory)) == (bytes(1000), ["key"])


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

    assembly(write_routine(Work(), host_target(), lambda _: "callee"))
    before = resident()
    release_llvm()
    assert resident() < before / 4
    assert "pthread_cond_wait" in assembly(write_routine(Work(), host_target(), lambda _: "callee"))


CROWD = """
import contextlib, os, sys, threading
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
            with contextlib.suppress(FileNotFoundError):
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
