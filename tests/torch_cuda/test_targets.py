"""What Triton makes of each kind of kernel for Turing, Ampere and Hopper, read from the compiled code."""

import re
import subprocess

import pytest
import triton

import mindrt
from benchmarks import zoo
from mindrt import operators as op
from mindrt.backend import ValueType, dtypes
from mindrt_torch_cuda.triton_kernels.compiler import compile_source
from tests.torch_cuda.graphs import BATCH, LENGTH, build, kernels
from tests.torch_cuda.test_state import FOLLOWS, decoder, zeros
from tests.torch_cuda.test_triton import NESTS, PAST, sources

SHARED_BYTES = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}
"""For one block. That of sm_80 is the least among the GPUs that get its tiles."""
slow = pytest.mark.slow


@pytest.fixture(params=[75, 80, pytest.param(90, marks=slow)], ids="sm_{}".format)
def capability(request, double):
    double.properties.major, double.properties.minor = divmod(request.param, 10)
    return request.param


@pytest.fixture
def ptx_of(capability, tmp_path):
    """Compiles a source, and asserts that it fits the GPU and spills no register."""

    def compile_and_check(source):
        kernel, file = compile_source(source, capability), tmp_path / "kernel.cubin"
        file.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file], text=True)
        # CUDA's exact sine and cosine keep a few words on the stack for huge arguments.
        allowed = 32 if re.search(r"libdevice\.(sin|cos)\b", source.text) else 0
        assert int(re.search(r"STACK:(\d+)", usage)[1]) <= allowed, source.text
        assert kernel.metadata.shared <= SHARED_BYTES[capability]
        assert "tf32" not in kernel.asm["ptx"]
        return kernel.asm["ptx"]

    return compile_and_check


def attention(dtype, size, mask):
    def attend(query, key, value, given):
        if mask == "whole":
            return op.attention(query, key, value, given, scale=0.3)
        own = op.expand_dims(op.iota(size=LENGTH), 1)
        return op.banded_attention(query, key, value, given, given, op.subtract(own, 3), own, scale=0.3)

    rows = LENGTH if mask == "whole" else 1
    shapes = [(BATCH, 4, LENGTH, size), *[(BATCH, 2, PAST, size)] * 2, (BATCH, 1, rows, PAST)]
    return build(attend, *(ValueType(dtype, shape) for shape in shapes))


@pytest.mark.parametrize(
    ("dtype", "size", "mask"),
    [
        (dtypes.FLOAT16, 128, "band"),
        pytest.param(dtypes.FLOAT16, 128, "whole", marks=slow),
        pytest.param(dtypes.FLOAT16, 64, "whole", marks=slow),
        pytest.param(dtypes.BFLOAT16, 64, "band", marks=slow),
        pytest.param(dtypes.FLOAT32, 64, "whole", marks=slow),
        pytest.param(dtypes.FLOAT32, 256, "band", marks=slow),
    ],
    ids=str,
)
def test_attention_uses_tensor_cores_or_leaves_many_queries_to_torch(capability, ptx_of, dtype, size, mask):
    step = kernels(mindrt.load(attention(dtype, size, mask), device="cuda"))[-1]
    parts, _, *blocks = map(ptx_of, step.sources)
    assert "ld.global.v4" in parts
    is_generated = size == 64 if dtype == dtypes.FLOAT32 else capability >= 80
    assert (len(blocks), "Torch's fused attention" in step.note) == (is_generated, not is_generated)
    if blocks and dtype != dtypes.FLOAT32:
        assert ("wgmma" if capability == 90 else "mma.sync") in blocks[0]


@slow
@pytest.mark.parametrize("name", NESTS)
def test_loop_nests_spill_nothing(ptx_of, name):
    assert [ptx_of(source) for source in sources(mindrt.load(build(*NESTS[name]), device="cuda"))]


@slow
def test_rooms_that_are_found_by_a_shift_are_read_with_wide_loads(ptx_of, double):
    model = mindrt.load(decoder(64), device="cuda")
    model.new_state(FOLLOWS, dict.fromkeys(FOLLOWS, zeros(1, 1, 0, 64)))
    shifted = [source for source in double.sources if " += tl.load(table" in source.text]
    (writing,) = (source for source in shifted if "tl.store(tensor0" in source.text)
    (reading,) = (source for source in shifted if "tl.sum(query" in source.text)
    assert "st.global.v4" in ptx_of(writing) and "ld.global.v4" in ptx_of(reading)


@slow
@pytest.mark.parametrize("name", ["minilm", "smollm2"])
def test_the_kernels_of_real_models_spill_nothing(ptx_of, name):
    assert [ptx_of(source) for source in sources(mindrt.load(zoo.path(name), device="cuda", precision="float16"))]
