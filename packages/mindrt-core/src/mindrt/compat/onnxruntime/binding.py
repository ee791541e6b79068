"""`IOBinding`: inputs and outputs that are named once and used for many runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mindrt.compat.onnxruntime.element_types import ElementType
from mindrt.compat.onnxruntime.options import RunOptions
from mindrt.compat.onnxruntime.values import OrtValue, value_of
from mindrt.errors import InputError
from mindrt.ir import Array

if TYPE_CHECKING:
    from mindrt.compat.onnxruntime.session import InferenceSession


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._targets: dict[str, OrtValue | str] = {}
        """For each output, the value to fill, or the type of device on which to make one."""
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.bind_ortvalue_input(name, OrtValue._at(buffer_ptr, shape, element_type, device_type))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._targets[name] = device_type.lower()
        elif element_type is None or shape is None:
            raise InputError(f"output {name!r} is bound to a buffer, so it needs an element_type and a shape.")
        else:
            self._targets[name] = OrtValue._at(buffer_ptr, shape, element_type, device_type)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value._copy_to_host() for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Every copy has ended by the time its call returns."""

    synchronize_outputs = synchronize_inputs

    def _run(self, run_options: RunOptions | None) -> None:
        if not self._targets:
            raise InputError("no output is bound: call bind_output first.")
        results = self._session._fetch(list(self._targets), self._inputs, run_options, self._session._on_host)
        self._results = [self._deliver(name, value_of(data)) for name, data in zip(self._targets, results, strict=True)]

    def _deliver(self, name: str, result: OrtValue) -> OrtValue:
        target = self._targets[name]
        if isinstance(target, str):
            stays = target == result.device_name() or not result.is_tensor()
            return result if stays else OrtValue.ortvalue_from_numpy(result.numpy(), target)
        try:
            target.update_inplace(result)
        except InputError as error:
            raise InputError(f"output {name!r} does not fit its binding: {error}") from None
        return target
