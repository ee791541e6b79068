"""What a model file may ask for. Each limit is far above what real models need."""

MOST_NESTING = 30
"""Levels of control flow and of function calls within each other."""
TOO_DEEP = f"its control flow and functions are nested over {MOST_NESTING} deep, which is the limit."
MOST_NODES = 250_000
"""Nodes once every function call is expanded. A loop's body counts twice, since it may be built more than once."""
MOST_ENTRIES = 4 * MOST_NODES
"""Nodes, initializers and type annotations of the main graph, as they stand in the file."""
MOST_SPARSE_BYTES = 2**28
"""All sparse tensors together, once they are dense."""
NEWEST_OPSET = 29
"""The version of the default domain that the converters follow."""
