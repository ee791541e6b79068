"""The one part of `onnxruntime.transformers` that libraries need to run models, for where it is not installed."""
