"""Everything that multiplies matrices.

From the inside out: `tile` sums in registers, `blocks` keeps its operands in the cache, and `product` is the kernel.
`floats`, `integers`, `byte_dots` and `few_bits` supply the operands, through `packing` at load or `panels` at run time.
Where there are too few rows for a tile, `rowwise` takes its place. `rotated` and `byte_blocks` take floats, and
multiply them as bytes after `rounding`; on x86 without a dot product, `rotated` has the tile of `short_runs`.
`paired` multiplies bfloat16, in the form that `pairs` gives it. Attention is two products with a softmax in between.
"""
