"""mindrt's CPU backend. This is its entry point, which imports the kernels only when the device is opened."""

from mindrt.backend import DeviceContext, DeviceFactory, InputError, Options, hookimpl

INTERFACE_VERSION = 1


def _open(options: Options) -> DeviceContext:
    native = options.device_options.get("native", True)
    if native not in (True, False):
        raise InputError(f"the device option 'native' must be True or False, not {native!r}.")
    if native:
        from mindrt_cpu.native.device import NativeDevice

        return NativeDevice(options)
    from mindrt_cpu.device import NumpyDevice

    return NumpyDevice(options)


@hookimpl
def mindrt_devices() -> list[DeviceFactory]:
    description = "this machine's processor, through generated native code and NumPy"
    return [DeviceFactory("cpu", _open, description, host_priority=100, option_names=("native", "tiles"))]
