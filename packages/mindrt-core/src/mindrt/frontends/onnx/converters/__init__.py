"""The converters, by family. Importing a module registers those in it."""

from mindrt.frontends.onnx.converters import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    control,
    creation,
    indexing,
    matrices,
    microsoft,
    normalisation,
    quantised,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    shapes,
    signal,
    windows,
)
