"""Converters from ATen operators to the IR, by family. Importing this package fills the registry."""

from mindrt.frontends.torch.converters import (  # noqa: F401
    activations,
    attention,
    creation,
    elementwise,
    indexing,
    linear,
    movement,
    normalisation,
    recurrent,
    reductions,
    windows,
)
