"""Faults of a device as a whole, which would otherwise be blamed on each of its kernels."""

import time

import numpy as np

from mindrt.device.context import DeviceContext
from mindrt.device.control import RunControl
from mindrt.errors import MindrtError
from mindrt.ir import DType
from mindrt.testing.cases import Draw, Sample
from mindrt.testing.trials import Trial, feeds_of

_PAUSES = (0.01, 0.03, 0.2)
"""In seconds. A race may be won at times, so there are several tries."""


def why_not_stored(device: DeviceContext, dtype: DType) -> str | None:
    """What becomes of a dtype that the device claims to store, if it does not come back as it was."""
    sent = Draw(dtype).edges()
    control = RunControl()
    try:
        device.begin(control)
        array = device.upload(sent)
        device.synchronize(control)
        received = np.asarray(device.download(array))
    except Exception as error:
        return f"moving {dtype} raised {type(error).__name__}: {error}"
    return None if received.dtype == dtype else f"{dtype} comes back as {received.dtype}"


@np.errstate(all="ignore")
def results_arrive_late(trial: Trial, sample: Sample) -> bool:
    """Whether a result goes on changing once its run is over, and the device has been synchronised."""
    for pause in _PAUSES:
        try:
            model = trial.model(sample)
            tensors = model.run(dict(zip(model.inputs, feeds_of(sample), strict=True)), to_host=False).values()
            at_once = [np.asarray(tensor).tobytes() for tensor in tensors]
        except MindrtError:
            return False
        time.sleep(pause)
        if at_once != [np.asarray(tensor).tobytes() for tensor in tensors]:
            return True
    return False
