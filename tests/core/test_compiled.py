"""`load(cache=...)`: what is saved, when it is used, and that nothing stale or damaged ever is."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import mindrt
from mindrt import backend
from mindrt import operators as op
from mindrt.loading import identity
from mindrt.observers import NanCheck, Profiler
from tests import least_backend
from tests.core.probe import chain, floats, only
from tests.onnx.making import model
from tests.smoke.tiny import WEIGHT, tiny_feeds, tiny_model, tiny_reference

CONTROL_FLOW = """g (float[n] x, int64 trips, bool flag) => (float[n] total, float[?, n] steps, int64[1, ?] places) {
    total, steps = Loop(trips, "", x) <body = b (int64 i, bool c, float[n] v) => (bool c, float[n] w, float[n] s) {
        w = If(flag) <then_branch = t () => (float[n] a) { a = Add(v, x) },
                      else_branch = e () => (float[n] b) { b = Mul(v, x) }>
        s = Neg(w)
    }>
    places = NonZero(total)
}"""
ANY_RANK = """g (float[] x) => (float[] y) <float[1] two = {2}> { d = Mul(x, two) y = Softmax(d) }"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "compiled"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "m.onnx").write_bytes(tiny_model())
    return tmp_path / "m.onnx"


def reopened(source, folder, **options):
    opened = mindrt.load(source, cache=folder, **options)
    assert opened.report().from_cache, opened.explain()
    assert opened.stats().compiles == 0
    return opened


def compiled(source, folder, **options):
    fresh = mindrt.load(source, cache=folder, **options)
    assert not fresh.report().from_cache
    return fresh


def assert_same_bits(first, second, feeds, **keywords):
    for ours, theirs in zip(*(it.run(feeds, **keywords).values() for it in (first, second)), strict=True):
        assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())


@pytest.mark.parametrize(
    "options", [{}, {"fuse": False}, {"strategy": "per-kernel"}, {"device_options": {"native": False}}], ids=str
)
def test_a_saved_program_is_the_one_that_was_compiled(path, folder, options):
    fresh = compiled(path, folder, **options)
    saved = reopened(path, folder, **options)
    assert saved.report().graph == fresh.report().graph
    assert saved.report().signature == fresh.report().signature
    for sizes in ((2, 5), (1, 33), (0, 3)):
        assert_same_bits(fresh, saved, tiny_feeds(*sizes))
    np.testing.assert_allclose(only(saved.run(tiny_feeds(2, 5))), tiny_reference(tiny_feeds(2, 5)), atol=1e-5)
    assert saved.stats().compiles == 0


def test_errors_of_a_saved_program_are_worded_alike(path, folder):
    feeds = tiny_feeds(2, 3)
    wrong = [feeds | {"ids": feeds["ids"] + 50}, feeds | {"scale": np.ones((2, 4, 1), np.float32)}]
    for bad in wrong:
        messages = []
        for subject in (mindrt.load(path, cache=folder), reopened(path, folder), mindrt.load(path)):
            with pytest.raises(mindrt.InputError) as raised:
                subject.run(bad)
            messages.append(str(raised.value))
        assert len(set(messages)) == 1


def test_a_failed_check_of_a_saved_program_has_its_facts(folder):
    source = model("g (float[n] x, float[m] y) => (float[?] z) { [sum] z = Add(x, y) }")
    compiled(source, folder)
    with pytest.raises(mindrt.InputError, match=r"'sum': cannot broadcast the shapes \(2,\) and \(3,\)"):
        reopened(source, folder).run({"x": floats(1, 2), "y": floats(1, 2, 3)})


def test_a_load_from_the_folder_imports_no_compiler(path, folder):
    compiled(path, folder)
    script = """
import json, sys, numpy as np, mindrt
model = mindrt.load(sys.argv[1])
model.run({"ids": np.zeros((1, 2), np.int64), "scale": np.ones((1, 2, 1), np.float32)})
print(json.dumps(list(sys.modules)))"""
    environment = os.environ | {"MINDRT_MODEL_CACHE": str(folder)}
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, env=environment, check=True)
    unwanted = ("onnx", "llvmlite", "mindrt.compiler", "mindrt.operators", "mindrt.loops", "mindrt_cpu.native")
    assert [name for name in json.loads(done.stdout) if name.startswith(unwanted)] == []


def test_control_flow_and_data_dependent_shapes_are_saved(folder):
    fresh = compiled(model(CONTROL_FLOW), folder)
    saved = reopened(model(CONTROL_FLOW), folder)
    for flag in (True, False):
        assert_same_bits(fresh, saved, {"x": floats(1, 0, 3), "trips": 3, "flag": flag})
    assert saved.run({"x": floats(1, 0, 3), "trips": 2, "flag": True})["total"].tolist() == [3, 0, 9]


def test_a_seeded_draw_starts_over(folder):
    source = model("g (float[n] x) => (float[n] y) { y = RandomNormalLike<seed = 3.0>(x) }")
    fresh, saved = compiled(source, folder), reopened(source, folder)
    for _ in range(2):
        assert_same_bits(fresh, saved, {"x": floats(0, 0, 0)})


@pytest.mark.parametrize("keywords", [{}, {"timeout": 60}, {"observers": [Profiler()]}])
def test_any_type_variants_are_added_as_runs_need_them(folder, keywords):
    source, plain = model(ANY_RANK), mindrt.load(model(ANY_RANK))
    vector, matrix = {"x": floats(1, 2)}, {"x": np.eye(2, dtype=np.float32)}
    compiled(source, folder).run(vector)
    second = reopened(source, folder)
    assert_same_bits(plain, second, vector, **keywords)
    assert second.stats().compiles == 0
    assert_same_bits(plain, second, matrix, **keywords)
    assert second.stats().compiles > 0
    third = reopened(source, folder)
    assert_same_bits(plain, third, vector)
    assert_same_bits(plain, third, matrix)
    assert third.stats().compiles == 0
    assert len(list(folder.iterdir())) == 1


def test_concurrent_runs_that_lack_a_variant_all_succeed(folder):
    compiled(model(ANY_RANK), folder)
    saved = reopened(model(ANY_RANK), folder)
    futures = [saved.submit({"x": np.zeros((2,) * rank, np.float32)}) for rank in (1, 2, 3, 1, 2, 3)]
    assert all((only(future.result(60)) == 0.5).all() for future in futures)


def test_some_outputs_of_a_saved_program_need_no_source(tmp_path, folder):
    text = "g (float[n, 2] x) => (float[n, 2] a, float[n, 2] b) { e = Exp(x) a = Softmax(e) s = Sin(x) b = Softmax(s) }"
    onnx.save(model(text), tmp_path / "m.onnx")
    fresh, saved = compiled(tmp_path / "m.onnx", folder, fuse=False), reopened(tmp_path / "m.onnx", folder, fuse=False)
    (tmp_path / "m.onnx").unlink()
    assert_same_bits(fresh, saved, {"x": np.eye(2, dtype=np.float32)}, outputs=["b"])
    assert saved.stats().launches == fresh.stats().launches < len(saved.report().kernels)


def test_what_needs_the_source_reads_it_or_says_that_it_has_changed(path, folder):
    fresh, saved, late = compiled(path, folder), reopened(path, folder), reopened(path, folder)
    twin = pickle.loads(pickle.dumps(saved))
    assert twin.options.cache is None
    assert_same_bits(fresh, twin, tiny_feeds(2, 3))
    saved.run(tiny_feeds(2, 3), observers=[NanCheck()])
    flip_a_bit_of(path, WEIGHT)
    with pytest.raises(mindrt.ModelError, match="has changed since it was loaded"):
        pickle.dumps(late)
    assert_same_bits(fresh, late, tiny_feeds(2, 3))


def flip_a_bit_of(path, weight):
    """The file keeps its size and its time."""
    status, contents = path.stat(), bytearray(path.read_bytes())
    contents[contents.index(weight.tobytes()) + 2] ^= 64
    path.write_bytes(contents)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("external", [False, True])
def test_one_changed_bit_of_a_weight_is_noticed(path, folder, external):
    if external:
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    feeds = tiny_feeds(4, 9)
    before = only(compiled(path, folder).run(feeds))
    flip_a_bit_of(path.with_name("weights.bin") if external else path, WEIGHT)
    changed = compiled(path, folder)
    assert not np.array_equal(only(changed.run(feeds)), before)
    assert_same_bits(mindrt.load(path), reopened(path, folder), feeds)
    flip_back = bytearray(WEIGHT.tobytes())
    flip_back[2] ^= 64
    flip_a_bit_of(path.with_name("weights.bin") if external else path, np.frombuffer(flip_back, np.float32))
    np.testing.assert_array_equal(only(reopened(path, folder).run(feeds)), before)


def test_missing_external_data_is_an_error_and_no_hit(path, folder):
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    compiled(path, folder)
    path.with_name("weights.bin").unlink()
    with pytest.raises(mindrt.ModelError, match="no such file beside the model"):
        mindrt.load(path, cache=folder)


def test_only_what_changes_the_program_is_in_the_key(path, folder, monkeypatch):
    compiled(path, folder)
    reopened(path.read_bytes(), folder, threads=1, memory_limit=1 << 30, plugins=[Profiler()])
    for options in ({"fuse": False}, {"precision": "int8"}, {"device_options": {"winograd": False}}):
        compiled(path, folder, **options)
    monkeypatch.setattr("mindrt.loading.cached.digest_software", lambda: "another version")
    compiled(path, folder)


def test_the_software_is_known_by_its_source(tmp_path, monkeypatch):
    (tmp_path / "some_plugin").mkdir()
    (tmp_path / "some_plugin" / "__init__.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    digests = []
    for text in ("factor = 2", "factor = 3"):
        (tmp_path / "some_plugin" / "passes.py").write_text(text)
        monkeypatch.setattr(identity, "installed", lambda: ([__import__("some_plugin")], {}))
        digests.append(identity.digest_software.__wrapped__())
    assert digests[0] != digests[1]


class Scaling:
    def __init__(self, factor):
        self.factor = factor

    @backend.hookimpl
    def mindrt_operators(self):
        return [backend.CustomOperator("local", "Scale", lambda x: op.multiply(x, self.factor))]


def test_an_own_plugin_must_say_what_it_is(folder):
    source = model("g (float[n] x) => (float[n] y) { y = local.Scale(x) }")
    assert "has no `cache_key`" in compiled(source, folder, plugins=[Scaling(2)]).explain()
    assert not folder.exists()
    for load in (compiled, reopened):
        for factor in (2, 3):
            plugin = Scaling(factor)
            plugin.cache_key = str(factor)
            assert load(source, folder, plugins=[plugin]).run({"x": [1]})["y"] == factor


def test_what_cannot_be_saved_runs_and_says_why(folder):
    class Calling:
        cache_key = ""

        @backend.hookimpl
        def mindrt_operators(self):
            return [backend.CustomOperator("local", "Call", lambda x: op.python_call(x, function=abs, count=1))]

    calling = compiled(model("g (float[n] x) => (float[n] y) { y = local.Call(x) }"), folder, plugins=[Calling()])
    assert calling.run({"x": [-1]})["y"] == 1
    assert "runs Python code" in calling.explain()
    assert "a Graph has no bytes" in compiled(chain(1), folder).explain()
    assert (
        "cannot save its kernels" in compiled(tiny_model(), folder, device="least", plugins=[least_backend]).explain()
    )
    assert not folder.exists()
    with pytest.raises(mindrt.InputError, match="jit takes no cache"):
        mindrt.jit(abs, cache=folder)
    with pytest.raises(mindrt.InputError, match="cache must be the path of a folder"):
        mindrt.load(chain(1), cache=True)


FEW = backend.KernelTable("few", {op.multiply: np.multiply, op.exp: np.exp})


class ByName(backend.KernelArchiver):
    target = "Any Processor!"

    def save(self, kernels):
        return [kernel.operator.name for kernel in kernels]

    def open(self, saved):
        return [FEW.kernel(backend.Node(getattr(op, name), (), {})) for name in saved]


class Archiving(backend.DeviceContext):
    upload = download = staticmethod(np.asarray)
    kernel = staticmethod(FEW.kernel)
    archiver = ByName()


def test_another_backend_saves_its_kernels_beside_the_hosts(path, folder):
    class Plugin:
        cache_key = "1"

        @backend.hookimpl
        def mindrt_devices(self):
            return [backend.DeviceFactory("few", Archiving)]

    fresh = compiled(path, folder, device="few", plugins=[Plugin()])
    saved = mindrt.load(path, cache=folder, device="few", plugins=[Plugin()])
    assert saved.report().from_cache
    assert {kernel.device for kernel in saved.report().kernels} == {"few", "cpu"}
    assert "copy from cpu to few of the result of MatMul node 'project', float32[batch, length, 24]" in saved.explain()
    assert_same_bits(fresh, saved, tiny_feeds(2, 3))


def test_no_damage_is_ever_misread(path, folder):
    fresh = compiled(path, folder)
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    random = np.random.default_rng(0)
    damaged = [b"", whole[:5], whole[:100], whole[: len(whole) // 2], whole[:-1], whole + b"\0", bytes(len(whole))]
    for place in (0, 9, 75, 83, 100, *random.integers(0, 3000, 6), *random.integers(0, len(whole), 6)):
        damaged.append(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    for contents in damaged:
        entry.unlink()
        entry.write_bytes(contents)
        assert_same_bits(fresh, compiled(path, folder), tiny_feeds(1, 2))
        reopened(path, folder)


def test_an_entry_under_another_name_is_not_taken_for_it(path, folder):
    compiled(path, folder)
    (first,) = folder.iterdir()
    compiled(model(CONTROL_FLOW), folder)
    (second,) = set(folder.iterdir()) - {first}
    second.replace(first)
    compiled(path, folder)


def test_a_folder_moves_and_others_may_read_it(path, folder, tmp_path):
    umask = os.umask(0o022)
    try:
        fresh = compiled(path, folder)
    finally:
        os.umask(umask)
    assert [it.stat().st_mode & 0o777 for it in (folder, *folder.iterdir())] == [0o755, 0o644]
    shutil.move(folder, tmp_path / "elsewhere")
    shutil.move(path, tmp_path / "renamed.onnx")
    saved = reopened(tmp_path / "renamed.onnx", tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "elsewhere")
    assert_same_bits(fresh, saved, tiny_feeds(2, 3))


def test_a_folder_that_takes_nothing_gives_one_warning(path):
    with pytest.warns(RuntimeWarning, match="cannot be written to") as caught:
        mindrt.load(path, cache=path / "within a file").run(tiny_feeds(1, 1))
    assert len(caught) == 1


def test_racing_writers_leave_one_sound_entry(path, folder):
    with ThreadPoolExecutor(4) as threads:
        models = list(threads.map(lambda _: mindrt.load(path, cache=folder), range(8)))
    assert len(list(folder.iterdir())) == 1
    for each in models:
        assert_same_bits(each, reopened(path, folder), tiny_feeds(1, 2))


def test_a_state_in_bytes_goes_on_alike_from_the_folder(folder):
    source = model("""step (float[n, 64] x, float[past, 64] keys) => (y, all_keys) {
        key = MatMul(x, w)  all_keys = Concat<axis = 0>(keys, key)  y = ReduceSum(all_keys)
    }""")
    weight = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    source.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    caches = []
    for load in (compiled, reopened):
        loaded = load(source, folder, precision="int8")
        state = loaded.new_state({"keys": "all_keys"}, {"keys": weight[:0]})
        for rows in np.split(weight, 16):
            loaded.run({"x": rows}, state=state)
        caches.append(state["keys"])
    assert loaded.stats().compiles == 0
    assert caches[0].tobytes() == caches[1].tobytes()
    exact = weight.astype(float) @ weight
    assert np.linalg.norm(caches[1] - exact) < 0.02 * np.linalg.norm(exact)
