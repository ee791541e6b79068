"""mindrt's CUDA backend. This is its entry point, which imports Torch only when a device is opened."""

from __future__ import annotations

from mindrt import backend
from mindrt.backend import DeviceContext, DeviceFactory, Graph, Options, hookimpl

INTERFACE_VERSION = 1
_LAST = -1000


def _open_cuda(options: Options) -> DeviceContext:
    from mindrt_torch_cuda.opening import open_cuda

    return open_cuda(options)


def _open_host(options: Options) -> DeviceContext:
    from mindrt_torch_cuda.opening import open_host

    return open_host(options)


def _compile_ahead(graph: Graph, context: backend.PassContext) -> Graph:
    """Core prepares kernels one at a time. Started here, Triton's compilations run side by side."""
    if start := getattr(context.device, "start_triton", None):
        start(graph)
    return graph


@hookimpl
def mindrt_devices() -> list[DeviceFactory]:
    gpu, host = "an NVIDIA GPU, through Torch, Triton and CUDA graphs", "this machine's processor, through Torch"
    return [
        DeviceFactory("cuda", _open_cuda, gpu, indexed=True, option_names=("triton", "graphs")),
        DeviceFactory("torch-cpu", _open_host, host, host_priority=50, option_names=("triton",)),
    ]


@hookimpl
def mindrt_passes_after_selection() -> list[backend.Pass]:
    return [backend.Pass("start compiling Triton kernels", _compile_ahead, _LAST)]
