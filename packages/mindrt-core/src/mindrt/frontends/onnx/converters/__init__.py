"""The converters, by family. Importing a module registers those in it."""

from mindrt.frontends.onnx.converters import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    control,
    creation,
    gguf,
    indexing,
    matrices,
    microsoft,
    ngrams,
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
