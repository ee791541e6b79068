"""A kernel's way through Triton's real compiler, loader and launcher, down to the driver's door."""

import ctypes
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import triton

from mindrt.backend import dtypes
from mindrt_torch_cuda.triton_kernels.compiler import GpuCompiler
from mindrt_torch_cuda.triton_kernels.source import Source, Target

STREAM = 0x5EA


def launch_into_the_stand_in():
    torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
    torch.cuda.get_device_capability, torch.cuda.device = lambda device: (9, 0), nullcontext
    torch._C._cuda_getCurrentRawStream = lambda index: STREAM
    driver = ctypes.CDLL("libcuda.so.1")

    def noted(name):
        return ctypes.c_longlong.in_dll(driver, name).value

    source = Source("    tl.store(tensor1, tl.load(tensor0))\n", (dtypes.BOOL, dtypes.BFLOAT16), warps=8)
    program = GpuCompiler(torch.device("cuda", 0), Target(90, 132)).request(source).result()
    assert noted("launches") == 0
    tensors = [torch.zeros(1), torch.zeros(1), torch.zeros(3)[1:], torch.zeros(0)]
    program(7)(*tensors)
    assert [noted(name) for name in ("launches", "programs", "threads", "stream")] == [1, 7, 8 * 32, STREAM]
    assert list((ctypes.c_longlong * 4).in_dll(driver, "first_arguments")) == [x.data_ptr() for x in tensors]


@pytest.mark.slow
def test_a_launch_reaches_the_driver_with_its_grid_stream_and_pointers(tmp_path):
    headers, here = Path(triton.__file__).parent / "backends/nvidia/include", Path(__file__)
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["cc", f"-I{headers}", here.with_name("driver.c"), *library], check=True)
    folders = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"), str(tmp_path))
    code = f"import {__name__} as tests; tests.launch_into_the_stand_in()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | folders, cwd=here.parents[2], check=True)
