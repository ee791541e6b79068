"""A mindrt backend on JAX. This is its entry point, which imports JAX only when the device is opened."""

from mindrt.backend import DeviceContext, DeviceFactory, Options, hookimpl

INTERFACE_VERSION = 1


def open_device(options: Options) -> DeviceContext:
    from mindrt_jax.device import JaxDevice

    return JaxDevice(options)


@hookimpl
def mindrt_devices() -> list[DeviceFactory]:
    return [DeviceFactory("jax", open_device, "JAX's default device")]
