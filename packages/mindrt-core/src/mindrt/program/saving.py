"""The saved form of a program: which records it is made of, and what stands for its devices and kernels."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from mindrt.caching import OnceCache
from mindrt.device.context import DeviceContext
from mindrt.device.kernel import Kernel
from mindrt.device.saving import KernelArchiver
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import UnsupportedError
from mindrt.ir import Array, Check, Demand, DType, Expression, Layout, Origin, ValueType
from mindrt.ir.caches import Cache
from mindrt.ir.seeds import Seeds
from mindrt.ir.signature import ContainerType, Signature, TensorType
from mindrt.program import rows, table
from mindrt.program.encoding import Form, Makers
from mindrt.program.sizes_kernel import SizesKernel
from mindrt.program.table import Key, NotSaved, Program, Stretch, Template

_RECORDS: Mapping[str, type] = {
    record.__name__: record
    for record in (
        Cache, Check, Layout, Origin, Program, Signature, Stretch, TensorType, ValueType, rows.Branch,
        rows.OpRuntimeInfo, rows.ReadShape, rows.ReadSizes, rows.Repeat, rows.RunKernel, rows.Specialise,
        rows.FindTokens, rows.Transfer, table.Declaration, table.Seen,
    )
}  # fmt: skip
"""The classes that are saved as their fields."""


class _Archive(NamedTuple):
    """All the kernels of one device, as it has saved them."""

    device: DeviceContext
    saved: object


def archiver_of(device: DeviceContext) -> KernelArchiver:
    if device.archiver is None:
        raise UnsupportedError(f"the device {device.name!r} cannot save its kernels.")
    return device.archiver


def forms_for(program: Program) -> Callable[[object], Form | None]:
    """How an `Encoder` writes this program and all within it. It raises `UnsupportedError` if that cannot be done."""
    from mindrt.ir.vocabulary import Vocabulary

    family = dict.fromkeys(program.family())
    places = _archive_kernels(family)

    def form_of(part: object) -> Form | None:
        match part:
            case SizesKernel():
                return "sizes", (part.device, part.elements, part.type)
            case Kernel() if part in places:
                return "kernel", places[part]
            case Seeds():
                return "seeds", (part.seed,)
            case Vocabulary():
                return "vocabulary", (part.keys,)
            case ContainerType():
                return "container", (part.kind, part.content, part.key)
            case _Archive():
                return "archive", part
            case DeviceContext():
                return "device", (part.name,)
            case DeviceTensor(array, dtype, shape, device):
                return "weight", (None if array is None else part.download(), dtype, shape, device)
            case Template(demands, _, _, variants):
                # Another thread may have compiled one since the kernels were gathered.
                whole = tuple((key, it) for key, it in variants.items() if it in family)
                return "template", (tuple(None if it is None else int(it) for it in demands), whole)
            case Check(condition, message, facts, origins):
                return "Check", (condition, message, _plain_fact(facts), origins)
            case _ if _RECORDS.get(type(part).__name__) is type(part):
                return type(part).__name__, _fields_of(part)
        return None

    return form_of


def makers_for(devices: Mapping[str, DeviceContext]) -> Makers:
    """How to read back what `forms_for` wrote, for these devices."""
    return {
        **_RECORDS,
        "archive": lambda device, saved: archiver_of(device).open(saved),
        "kernel": lambda kernels, place: kernels[place],
        "seeds": Seeds,
        "vocabulary": _vocabulary,
        "container": ContainerType,
        "sizes": SizesKernel,
        "device": devices.__getitem__,
        "weight": _upload_weight,
        "template": _saved_template,
    }


def _archive_kernels(programs: Iterable[Program]) -> dict[Kernel, tuple[_Archive, int]]:
    kernels: defaultdict[DeviceContext, dict[Kernel, None]] = defaultdict(dict)
    for program in programs:
        for part in program.parts:
            if isinstance(part, Stretch):
                own = map(program.kernel_of, (*part.rows, *part.launches))
                device = program.devices[part.rows[0].device]
                kernels[device].update({kernel: None for kernel in own if not isinstance(kernel, SizesKernel)})
            elif isinstance(part.action, rows.CallPython | rows.PluginActor):
                raise UnsupportedError(f"{part.place} runs Python code, which cannot be saved.")
    archives = {device: _Archive(device, archiver_of(device).save(list(own))) for device, own in kernels.items()}
    return {kernel: (archives[device], place) for device, own in kernels.items() for place, kernel in enumerate(own)}


def _fields_of(record: Any) -> Sequence[object]:
    if isinstance(record, tuple):
        return record
    return [getattr(record, field.name) for field in dataclasses.fields(record)]


def _plain_fact(fact: object) -> object:
    """A fact only goes into a message, so text will do for one that has no sizes in it."""
    if isinstance(fact, tuple):
        return tuple(map(_plain_fact, fact))
    return fact if type(fact) in (bool, int, float) or isinstance(fact, Expression | ValueType) else str(fact)


def _upload_weight(array: Array | None, dtype: DType, shape: tuple[int, ...], device: DeviceContext) -> DeviceTensor:
    return DeviceTensor(None if array is None else device.upload(array), dtype, shape, device)


def _vocabulary(keys: Array) -> object:
    from mindrt.ir.vocabulary import Vocabulary

    return Vocabulary(keys)


def _saved_template(demands: Sequence[int | None], saved: Sequence[tuple[Key, Program]]) -> Template:
    variants = OnceCache[Program](table.MOST_VARIANTS)
    for key, program in saved:
        variants.put(key, program)
    return Template(tuple(None if it is None else Demand(it) for it in demands), _not_saved, _not_saved, variants)


def _not_saved(_: object) -> NoReturn:
    raise NotSaved
