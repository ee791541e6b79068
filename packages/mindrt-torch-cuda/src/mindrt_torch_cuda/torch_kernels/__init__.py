"""A Torch kernel for every primitive: the complete, plain base that `cuda` and `torch-cpu` share."""

from mindrt_torch_cuda.torch_kernels import (  # noqa: F401 (each adds its functions to the table)
    caches,
    detection,
    elementwise,
    indexing,
    linear,
    movement,
    reductions,
    signal,
    windows,
)
