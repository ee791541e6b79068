"""The passes that form fused nodes.

After kernel selection: `expansion` opens up composites, `roles` says what each node can be in a kernel, `costs` chooses
among the merges that `clusters` allows, `rooms` spares concatenations their copies, and `groups` lowers the result.
Before it, `whole_graphs` serves backends that have a compiler of their own.
"""

from mindrt.backend import Graph
from mindrt_graphkernel.callback import Callback
from mindrt_graphkernel.fusion.expansion import expand_composites
from mindrt_graphkernel.fusion.groups import fuse_into_loops
from mindrt_graphkernel.fusion.rooms import leave_room_for_parts
from mindrt_graphkernel.fusion.whole_graphs import fuse_whole_graphs


def fuse(graph: Graph, callback: Callback) -> Graph:
    """Does whichever kind of fusion the device has and this side of kernel selection calls for."""
    device = callback.context.device
    support = device.fusion if device else None
    if device is None or support is None or support.whole_graphs == callback.uses_device_info:
        return graph
    if support.whole_graphs:
        return fuse_whole_graphs(graph, callback, support)
    expanded = expand_composites(graph, callback, support)
    return fuse_into_loops(leave_room_for_parts(expanded, callback, support), callback, device, support)
