"""Every operator, defined once, and the functions that write common expressions with them.

Used as `from mindrt import operators as op`. Axes count from the front, and operands never change dtype by themselves.
"""

from typing import TYPE_CHECKING

from mindrt.ir.intrinsics import deferred, read_shape, read_sizes, sizes
from mindrt.lazy import on_first_use
from mindrt.operators.caches import *
from mindrt.operators.contraction import *
from mindrt.operators.control import *
from mindrt.operators.detection import *
from mindrt.operators.draws import *
from mindrt.operators.elementwise import *
from mindrt.operators.groups import *
from mindrt.operators.indexing import *
from mindrt.operators.linear import *
from mindrt.operators.movement import *
from mindrt.operators.normalisation import *
from mindrt.operators.packed import *
from mindrt.operators.quantised import *
from mindrt.operators.recurrent import *
from mindrt.operators.reductions import *
from mindrt.operators.resampling import *
from mindrt.operators.rules import *
from mindrt.operators.sampling import *
from mindrt.operators.signal import *
from mindrt.operators.trees import *
from mindrt.operators.windows import *

__all__ = [
    "BYTES", "Activation", "Alignment", "Body", "Combine", "Geometry", "Outside", "Result", "Results", "Rounding",
    "Sampling", "Seeds", "Steps", "Tally", "absolute", "acos", "acosh", "add", "affine_grid", "any_type", "arange",
    "argmax", "argmin", "asin", "asinh", "atan", "atan2", "atanh", "attention", "average_pool", "banded_attention",
    "banded_mask", "bitwise_and", "bitwise_or", "bitwise_xor", "block_matmul", "branch", "broadcast_shapes",
    "broadcast_to", "cast", "ceil", "clamp_positions", "clip", "common_dtype", "concat", "cond", "convert",
    "convolution", "cos", "cosh", "cubic_weight", "cumulative_product", "cumulative_sum", "deferred", "dequantize",
    "dequantize_blocks", "dequantize_bytes", "divide", "dot", "dynamic_quantize", "einsum", "equal", "erf", "exp",
    "expand_dims", "expm1", "find_tokens", "fit_axis", "flat_positions", "flip", "floor", "fmod", "fourier_transform",
    "full", "fused", "gelu", "greater", "greater_equal", "grid_sample", "gru", "gru_by_steps", "integer_convolution",
    "integer_matmul", "interpolate", "iota", "is_from_data", "is_nan", "layer_norm", "leave_room", "less",
    "less_equal",
    "linear_weight", "log", "log1p", "log_softmax", "logical_and", "logical_not", "logical_or", "loop", "lstm",
    "lstm_by_steps", "mask_scores", "matmul", "matrix_transpose", "max_pool", "max_pool_positions", "maximum",
    "minimum", "move_axis", "multiply", "name_dtypes", "narrow", "negative", "no_votes", "nonzero", "not_equal",
    "overhang", "packed_attention", "pad", "pick", "positive_axes", "positive_axis", "power", "python_call", "quantize",
    "random_normal", "random_uniform", "read_shape", "read_sizes", "recur", "reduce_max", "reduce_mean", "reduce_min",
    "reduce_product", "reduce_sum", "reinterpret", "relayout", "relu", "remainder", "repeat", "repeat_elements",
    "repeat_heads", "require_axes", "require_broadcasts_to", "require_exact_shape", "require_shape", "resample",
    "resample_regions", "reshape", "reshape_inferring", "rint", "rms_norm", "rnn", "rnn_by_steps", "round_to_bytes",
    "round_to_integers", "rounded_block_matmul", "rsqrt", "run_recurrent", "same_size", "sample", "saturate",
    "scalar_of", "scatter_along_axis", "shift_left", "shift_right", "sigmoid", "sign", "sin", "sinh", "size_ratio",
    "sizes", "slice_axis", "softmax", "softmax_or_zeros", "softplus", "sort", "source_coordinates", "split", "sqrt",
    "squeeze", "stack", "strided_slice", "subtract", "sum_pool", "suppress_overlaps", "take", "take_along_axis",
    "take_nearest", "tan", "tanh", "tap_positions", "tile", "top_k", "transfer", "transpose", "transposed_convolution",
    "tree_votes", "unfold", "unpack_bits", "weighted_neighbours", "where", "whole_spectrum", "widened", "window_counts",
    "with_size", "within_reach",
]  # fmt: skip

# For what only the host holds: strings, boxes and the smallest numbers. A saved program seldom needs them.
__all__ += [
    "BOXED_DTYPES", "Vocabulary", "box_element", "box_erased", "box_inserted", "box_is_present", "box_joined",
    "box_kind", "box_length", "box_maps", "box_optional", "box_rows", "box_sequence", "change_case", "continue_cache",
    "convert_small", "decode_image", "equal_strings", "format_numbers", "from_small", "join_strings", "look_up",
    "match_pattern", "murmur_hash", "parse_numbers", "patterns", "rank_strings", "real_fourier_transform",
    "split_strings", "to_small", "tokenize", "unbox", "unbox_any", "unbox_map", "write_rows",
]  # fmt: skip

if TYPE_CHECKING:
    from mindrt.operators.for_the_host import *
else:
    __getattr__ = on_first_use(__name__, dict.fromkeys(__all__, "mindrt.operators.for_the_host:"))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
