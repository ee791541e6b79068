"""Opens a device: checks that it can be used, reads `device_options`, and puts its parts together."""

from functools import cache
from importlib.util import find_spec

import torch

from mindrt.backend import DeviceError, InputError, Options
from mindrt_torch_cuda.capturing import Capturer
from mindrt_torch_cuda.device import TorchDevice
from mindrt_torch_cuda.graphs import GraphCache
from mindrt_torch_cuda.queues import CudaQueue, Queue
from mindrt_torch_cuda.triton_kernels.source import Target

DEFAULT_GRAPHS = 64
_SHARE_FOR_GRAPHS = 8
"""A Model stops capturing once its graphs hold one part in so many of the GPU's memory."""

_queue_of = cache(CudaQueue)
_capturer_of = cache(Capturer)


def open_host(options: Options) -> TorchDevice:
    device = TorchDevice(options, Queue(torch.device("cpu")))
    if _choice(options, "triton", (False, "interpret")):
        if not find_spec("triton"):
            raise DeviceError("the device option triton='interpret' needs the package triton, which is not installed.")
        from mindrt_torch_cuda.triton_kernels.interpreter import Interpreter

        device.use_triton(Interpreter())
    return device


def open_cuda(options: Options) -> TorchDevice:
    most_graphs = options.device_options.get("graphs", DEFAULT_GRAPHS)
    if type(most_graphs) is not int or most_graphs < 0:
        raise InputError(f"the device option 'graphs' must be a count, or 0 for none, not {most_graphs!r}.")
    wants_triton = _choice(options, "triton", (True, False))
    gpu = find_gpu(options.device)
    properties = torch.cuda.get_device_properties(gpu)
    graphs = GraphCache(_capturer_of(gpu), most_graphs, properties.total_memory // _SHARE_FOR_GRAPHS)
    device = TorchDevice(options, _queue_of(gpu), graphs, f"{properties.name}, sm_{properties.major}{properties.minor}")
    if wants_triton and find_spec("triton"):
        from mindrt_torch_cuda.triton_kernels.compiler import GpuCompiler

        target = Target(10 * properties.major + properties.minor, properties.multi_processor_count)
        device.use_triton(GpuCompiler(gpu, target))
    elif wants_triton:
        device.remark = "nothing is fused, since triton is not installed"
    return device


def find_gpu(name: str) -> torch.device:
    if torch.version.cuda is None:
        raise DeviceError(
            f"the device {name!r} needs a CUDA build of Torch, but the one installed is {torch.__version__}. "
            "Install such a build, or use device='torch-cpu' to run the same kernels on the processor."
        )
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise DeviceError(f"the device {name!r} cannot be used, since Torch cannot start CUDA: {error}") from error
    index, count = int(name.partition(":")[2] or torch.cuda.current_device()), torch.cuda.device_count()
    if index >= count:
        raise DeviceError(f"there is no device {name!r}: the GPUs that Torch sees end at 'cuda:{count - 1}'.")
    return torch.device("cuda", index)


def _choice(options: Options, name: str, allowed: tuple[object, ...]) -> object:
    """A device option, of which the first allowed value is the default."""
    given = options.device_options.get(name, allowed[0])
    if given not in allowed:
        choices = " or ".join(map(repr, allowed))
        raise InputError(f"the device option {name!r} of {options.device!r} must be {choices}, not {given!r}.")
    return given
