"""The passes that leave out rows which no result depends on.

`axes` follows an axis back through one node, and `regions` rebuilds nodes for fewer rows. `read_rows` uses them for the
one row that a slice reads. For padding, `places` says where each tensor has its tokens, `ranges` what a mask becomes,
`needs` which nodes can do without the padding, and `packing` rewrites those.
"""

from mindrt_graphkernel.padding.packing import skip_padding
from mindrt_graphkernel.padding.read_rows import compute_read_rows

__all__ = ["compute_read_rows", "skip_padding"]
