"""The words through which Python and the tape's walker speak."""

import enum

from mindrt_cpu.runtime.pool import SCRATCH_BYTES

MOST_ARGUMENTS = 1024
SHARED_BYTES = 5 << 20
"""What the chunks of a kernel have for passing results from one stage to the next."""
NO_ARRAY = -1
"""In a tape, for an argument that lies in none of the launch's arrays."""


class Status(enum.IntEnum):
    """They follow the launching thread's scratch. Groups that are written apart lie on different cache lines."""

    SITE = 0
    """Not 0 once the launch is to stop. For a fault, which of the kernel's checks failed, counted from 1."""
    VALUE = 1
    """The value at fault."""
    STAGE = 16
    STAGES = 17
    CHECK = 18
    """The address of a Python callable."""
    CHECK_INTERVAL = 19
    NEXT_CHECK = 20
    THREAD_STATE = 21
    KEY = 22
    """That of the latest random draw. It counts on from launch to launch, and starts anywhere."""
    ARGUMENTS = 32
    """Not on the stack: the interpreter's exit ends a daemon thread that asks for the GIL, and workers read on."""
    SHARED = ARGUMENTS + MOST_ARGUMENTS


LAUNCH_BYTES = SCRATCH_BYTES + 8 * Status.SHARED + SHARED_BYTES
"""What a launching thread brings: its scratch, and then the status."""


class Header(enum.IntEnum):
    """The words of one launch. The walker writes the last two."""

    TABLE = 0
    SIZES = 1
    OBJECTS = 2
    """The address of the addresses of the launch's arrays, as Python objects."""
    DATA_WORD = 3
    """The word of such an object that points at its elements."""
    POOL = 4
    THREADS = 5
    SCRATCH = 6
    """The address of `LAUNCH_BYTES`."""
    CHECK = 7
    CHECK_INTERVAL = 8
    LOOP = 9
    """The address of a `Loop`, or 0 to walk the table once."""
    CURSOR = 10
    """The word of the table at which the latest kernel starts."""
    FAULT_VALUE = 11


class Loop(enum.IntEnum):
    """The words of a loop, whose array 0 is the trip's number. Four for each copy follow, then two for each swap."""

    MOST = 0
    MADE = 1
    GOES_ON = 2
    CONDITION = 3
    """The number of an array."""
    COPIES = 4
    SWAPS = 5
