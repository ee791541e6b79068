"""The passes before kernel selection, which make a graph smaller and give backends whole operators to choose for."""

from mindrt_graphkernel.rewrites.activations import ACTIVATIONS
from mindrt_graphkernel.rewrites.attention import ATTENTION
from mindrt_graphkernel.rewrites.blocks import BLOCKS
from mindrt_graphkernel.rewrites.folding import FOLDS
from mindrt_graphkernel.rewrites.matching import Rules
from mindrt_graphkernel.rewrites.normalisation import NORMALISATIONS
from mindrt_graphkernel.rewrites.phases import PHASES
from mindrt_graphkernel.rewrites.quantisation import multiply_bytes
from mindrt_graphkernel.rewrites.siblings import merge_sibling_products
from mindrt_graphkernel.rewrites.simplification import SIMPLIFICATIONS
from mindrt_graphkernel.rewrites.tables import TABLES

__all__ = ["FIRST_RULES", "SECOND_RULES", "merge_sibling_products", "multiply_bytes"]

FIRST_RULES = Rules(BLOCKS, SIMPLIFICATIONS, ACTIVATIONS, NORMALISATIONS)
SECOND_RULES = Rules(SIMPLIFICATIONS, ATTENTION, FOLDS, PHASES, TABLES)
"""These need to know how many readers a value has once the first rules have dropped some."""
