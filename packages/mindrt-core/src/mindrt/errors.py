"""Every error that mindrt raises."""


class MindrtError(Exception):
    """The base of all of mindrt's errors."""


class ModelError(MindrtError):
    """The model cannot be read, or does not describe a valid graph."""


class UnsupportedError(MindrtError):
    """The model is valid, but needs something that mindrt or the device lacks."""


class InputError(MindrtError, ValueError):
    """A feed or an option does not fit the model."""


class DeviceError(MindrtError):
    """The device is unknown, not installed or not usable."""


class RunError(MindrtError):
    """A run failed for a reason other than its inputs."""


class OutOfMemoryError(MindrtError):
    """A run needs more memory than the device has, or than `memory_limit` allows."""


class OverloadedError(MindrtError):
    """`submit` was called with `max_pending` runs already waiting, or where no thread can be started."""


class DeadlineExceeded(MindrtError, TimeoutError):
    """A run did not finish within its timeout."""


class OperandError(ModelError):
    """An operator's type rule refuses its operands, whatever the sizes turn out to be."""
