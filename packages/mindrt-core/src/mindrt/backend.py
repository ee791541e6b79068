"""All that a plugin imports."""

from typing import TYPE_CHECKING

from mindrt.actors.actor import OpActor
from mindrt.actors.context import Frame, KernelCallbacks, KernelEvent, OpContext
from mindrt.device.context import INTERFACE_VERSION, DeviceContext, DeviceFactory
from mindrt.device.control import RunControl
from mindrt.device.kernel import (
    Arrays,
    Declined,
    DeviceArray,
    FunctionKernel,
    Kernel,
    KernelError,
    Launch,
)
from mindrt.device.recording import Arena, Recording, last_uses, plan_arena
from mindrt.device.repetition import LoopWiring, RunTrips, Trips
from mindrt.device.saving import KernelArchiver, Segment
from mindrt.device.table import KernelTable
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import DeviceError, InputError, UnsupportedError
from mindrt.finalizers import finalize
from mindrt.forking import after_fork, hold_across_fork
from mindrt.hooks.markers import hookimpl
from mindrt.ir import (
    DEFAULT_LAYOUT,
    Array,
    Builder,
    Check,
    Dim,
    DType,
    Expression,
    Fusion,
    Graph,
    KernelInfo,
    Layout,
    Narrowing,
    Node,
    Operator,
    Origin,
    Renaming,
    Rewriter,
    Shape,
    Sizes,
    Symbol,
    Value,
    ValueType,
    View,
    at,
    constant,
    decompose,
    dims,
    dtypes,
    extract,
    inline,
    layout_of,
    new_size,
    operator,
    origins_of,
    prune,
    require,
    rewrite,
    verify,
)
from mindrt.ir.signature import Signature, TensorType
from mindrt.lazy import on_first_use
from mindrt.options import Options

if TYPE_CHECKING:
    from mindrt import operators
    from mindrt.hooks.records import (
        ActorFactory,
        CustomOperator,
        FrontEnd,
        ImportContext,
        Part,
        Pass,
        PassContext,
        Source,
    )
    from mindrt.loops import description as loops
    from mindrt.loops.description import FusionSupport, LoopNest
    from mindrt.loops.lowering import loops_of, lower
else:
    _RECORDS = ("ActorFactory", "CustomOperator", "FrontEnd", "ImportContext", "Part", "Pass", "PassContext", "Source")
    __getattr__ = on_first_use(
        __name__,
        {
            "operators": "mindrt.operators",
            "loops": "mindrt.loops.description",
            **dict.fromkeys(("FusionSupport", "LoopNest"), "mindrt.loops.description:"),
            **dict.fromkeys(("loops_of", "lower"), "mindrt.loops.lowering:"),
            **dict.fromkeys(_RECORDS, "mindrt.hooks.records:"),
        },
    )

__all__ = [
    "DEFAULT_LAYOUT",
    "INTERFACE_VERSION",
    "ActorFactory",
    "Arena",
    "Array",
    "Arrays",
    "Builder",
    "Check",
    "CustomOperator",
    "DType",
    "Declined",
    "DeviceArray",
    "DeviceContext",
    "DeviceError",
    "DeviceFactory",
    "DeviceTensor",
    "Dim",
    "Expression",
    "Frame",
    "FrontEnd",
    "FunctionKernel",
    "Fusion",
    "FusionSupport",
    "Graph",
    "ImportContext",
    "InputError",
    "Kernel",
    "KernelArchiver",
    "KernelCallbacks",
    "KernelError",
    "KernelEvent",
    "KernelInfo",
    "KernelTable",
    "Launch",
    "Layout",
    "LoopNest",
    "LoopWiring",
    "Narrowing",
    "Node",
    "OpActor",
    "OpContext",
    "Operator",
    "Options",
    "Origin",
    "Part",
    "Pass",
    "PassContext",
    "Recording",
    "Renaming",
    "Rewriter",
    "RunControl",
    "RunTrips",
    "Segment",
    "Shape",
    "Signature",
    "Sizes",
    "Source",
    "Symbol",
    "TensorType",
    "Trips",
    "UnsupportedError",
    "Value",
    "ValueType",
    "View",
    "after_fork",
    "at",
    "constant",
    "decompose",
    "dims",
    "dtypes",
    "extract",
    "finalize",
    "hold_across_fork",
    "hookimpl",
    "inline",
    "last_uses",
    "layout_of",
    "loops",
    "loops_of",
    "lower",
    "new_size",
    "operator",
    "operators",
    "origins_of",
    "plan_arena",
    "prune",
    "require",
    "rewrite",
    "verify",
]


def __dir__() -> list[str]:
    return __all__
