"""mindrt and its peers on a GPU, in float16. Each takes NumPy arrays and gives one, in a process of its own."""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch

import mindrt
from benchmarks import gpu_models, zoo

Run = Callable[[zoo.Feeds], np.ndarray]


def through_torch(module: Callable[..., torch.Tensor], device: str, lengths_change: bool = False) -> Run:
    def run(feeds: zoo.Feeds) -> np.ndarray:
        tensors = [torch.from_numpy(array).to(device, non_blocking=True) for array in feeds.values()]
        for tensor in tensors if lengths_change else ():
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        return module(*tensors).cpu().numpy()

    return run


def captured_by_hand(module: torch.nn.Module, device: str) -> Run:
    """The eager module as one CUDA graph for each shape."""

    @cache
    def capture(*types: tuple[torch.Size, torch.dtype]) -> Callable[..., torch.Tensor]:
        inputs = [torch.ones(shape, dtype=dtype, device=device) for shape, dtype in types]
        for _ in range(3):
            module(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = module(*inputs)

        def replay(*given: torch.Tensor) -> torch.Tensor:
            for target, source in zip(inputs, given, strict=True):
                target.copy_(source, non_blocking=True)
            graph.replay()
            return output

        return replay

    return through_torch(lambda *given: capture(*((x.shape, x.dtype) for x in given))(*given), "cpu")


class Engine:
    """One way to run one model. On `torch-cpu`, which is a dry run, the model is shallow and Torch only traces it."""

    def __init__(self, engine: str, name: str, device: str, side: int, lengths_change: bool) -> None:
        torch.set_grad_enabled(False)
        self._name, self._on_gpu, self._model = name, device != "torch-cpu", None
        module, place = gpu_models.build(name, shallow=not self._on_gpu), device.removeprefix("torch-")
        self._file = gpu_models.export(name, module, side) if engine == "mindrt" else None
        torch.zeros(1, device=place).cpu()  # Starting CUDA is no part of any engine's start-up.
        self._start = partial(self._start_peer, engine, module, place, lengths_change)
        if engine == "mindrt":
            self._start = partial(self._start_mindrt, device)
        self._run: Run | None = None

    def _start_mindrt(self, device: str) -> Run:
        model = self._model = mindrt.load(self._file, device=device, precision="float16", fallback=False)
        return lambda feeds: next(iter(model.run(feeds).values()))

    def _start_peer(self, engine: str, module: torch.nn.Module, device: str, lengths_change: bool) -> Run:
        module = module.to(device, torch.float16 if self._on_gpu else torch.float32, memory_format=torch.channels_last)
        if engine == "eager" or (engine == "captured" and not self._on_gpu):
            return through_torch(module, device)
        if engine == "captured":
            return captured_by_hand(module, device)
        how = {"mode": engine} if self._on_gpu else {"backend": "eager"}
        return through_torch(
            torch.compile(module, dynamic=None if lengths_change else False, **how), device, lengths_change
        )

    def __call__(self, shapes: Sequence[tuple[int, int]], seed: int) -> dict[str, object]:
        """One request for each (batch, size). The very first includes the engine's start-up."""
        seconds = []
        for index, shape in enumerate(shapes):
            feeds = gpu_models.feeds(self._name, *shape, seed=1000 * seed + index)
            start = time.perf_counter()
            self._run = self._run or self._start()
            result = self._run(feeds)
            seconds.append(time.perf_counter() - start)
        return {
            "seconds": seconds,
            "result": result,
            "megabytes": torch.cuda.memory_reserved() / 1e6 if self._on_gpu else None,
            "compiles": self._model.stats().compiles if self._model else None,
            "processor": torch.cuda.get_device_name() if self._on_gpu else "the processor, as a dry run",
        }
