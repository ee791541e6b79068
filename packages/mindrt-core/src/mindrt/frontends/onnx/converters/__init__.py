"""The converters, by family. Importing a module registers those in it."""

from mindrt.frontends.onnx.converters import (  # noqa: F401
    activations,
    arithmetic,
    attention,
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
    shapes,
    signal,
    windows,
)
