"""Where in the user's program a node comes from."""

import os
import re

import torch
from torch import fx

from mindrt.ir import Origin

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_ROOT = re.compile(r"^L\['\w+'\](\.|$)")
_MEMBER = re.compile(r"\._modules\['([^']+)'\]")


def origin_of(node: fx.Node) -> Origin:
    """The operator, the path of the innermost module, and the innermost line that is not Torch's own."""
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next(reversed(modules.values()), ("",))[0]
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    return Origin(
        operator_name(node), _ROOT.sub("", _MEMBER.sub(r".\1", path)), location=":".join(own[-1]) if own else ""
    )


def operator_name(node: fx.Node) -> str:
    name = getattr(node.target, "__name__", "")
    # Functionalisation wraps an operator that has effects or writes to its arguments.
    target = (
        node.args[1] if is_effect(node) else node.args[0] if name.startswith("auto_functionalized") else node.target
    )
    return str(getattr(target, "overloadpacket", None) or getattr(target, "__name__", target))


def is_effect(node: fx.Node) -> bool:
    return str(node.target) == "with_effects"
