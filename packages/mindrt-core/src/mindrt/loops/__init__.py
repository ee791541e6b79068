"""The device-neutral description of loop nests, and the lowering of nodes to it."""
