"""Every operator, defined once, and the functions that write common expressions with them.

Used as `from mindrt import operators as op`. Axes count from the front, and operands never change dtype by themselves.
"""

from mindrt.ir.intrinsics import deferred as deferred
from mindrt.ir.intrinsics import read_shape as read_shape
from mindrt.ir.intrinsics import read_sizes as read_sizes
from mindrt.ir.intrinsics import sizes as sizes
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
from mindrt.operators.quantised import *
from mindrt.operators.recurrent import *
from mindrt.operators.reductions import *
from mindrt.operators.resampling import *
from mindrt.operators.rules import *
from mindrt.operators.sampling import *
from mindrt.operators.signal import *
from mindrt.operators.windows import *
