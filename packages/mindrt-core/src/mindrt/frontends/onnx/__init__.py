"""The ONNX front end.

A file is read once (`source`, `wire`, `tensors`, `parser`) into plain records (`syntax`). To build a graph from those,
`survey` checks that every operator is supported, and `importer` calls one of the `converters` for each node.
"""

from mindrt.frontends.onnx.source import OnnxSource, open_source

__all__ = ["OnnxSource", "open_source"]
