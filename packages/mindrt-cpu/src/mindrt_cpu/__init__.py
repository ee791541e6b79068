"""mindrt's CPU backend. This is its entry point, which imports the kernels only when the device is opened."""

from mindrt.backend import DeviceContext, DeviceFactory, Options, hookimpl

INTERFACE_VERSION = 1


def _open(options: Options) -> DeviceContext:
    from mindrt_cpu.device import open_device

    return open_device(options)


@hookimpl
def mindrt_devices() -> list[DeviceFactory]:
    description = "this machine's processor, through generated native code and NumPy"
    return [DeviceFactory("cpu", _open, description, host_priority=100, option_names=("native", "tiles"))]
