"""What `explain()` says of a program, as records and as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from mindrt.ir import DType, Origin, printable
from mindrt.ir.kernel_info import STAYS_FLOAT32
from mindrt.ir.signature import Signature
from mindrt.program.rows import Branch, OpRuntimeInfo, PluginActor, Repeat, RunKernel, Specialise, Transfer
from mindrt.program.table import Key, Program, Stretch


@dataclass(frozen=True)
class KernelReport:
    """A kernel, or a node that has an actor of its own, such as a branch or a copy."""

    name: str
    device: str
    results: tuple[str, ...]
    """Their types, with any layout but the default."""
    nodes: tuple[Origin, ...]
    """The model's own, which it stands for."""
    reads: tuple[int, ...]
    gives: tuple[int, ...]
    """Tensors, by their numbers within its graph."""
    compute_dtype: DType | None = None
    """What `precision` made of float32."""
    fallback: str = ""
    """Why the device's own kernel for its nodes is not in use."""
    note: str = ""
    """The kernel's own remark."""
    summary: tuple[str, ...] = ()
    """What `explain()` says of it, before any bodies."""
    bodies: tuple[GraphReport, ...] = ()
    stays_float32: str = ""
    """Why `precision` left a product among its nodes as it was."""

    def lines(self) -> list[str]:
        return [*self.summary, *(line for body in self.bodies for line in body.lines())]


@dataclass(frozen=True)
class LaunchReport:
    """One call to the device."""

    kernels: tuple[KernelReport, ...]
    recorded_as: str = ""
    """Such as "native tape", where the device has joined the kernels."""
    note: str = ""

    def lines(self) -> list[str]:
        lines = [line for kernel in self.kernels for line in kernel.lines()]
        if not self.recorded_as:
            return lines
        return [f"recorded as one {self.recorded_as}{_remarks(self.note)}:", *_indented(lines, 2)]


@dataclass(frozen=True)
class StretchReport:
    """The kernels that one actor launches in turn."""

    kernels: tuple[KernelReport, ...]
    launches: tuple[LaunchReport, ...]

    def lines(self) -> list[str]:
        lines = (line for launch in self.launches for line in launch.lines())
        return [f"stretch of {len(self.kernels)} kernels in {len(self.launches)} launches:", *_indented(lines, 2)]


@dataclass(frozen=True)
class GraphReport:
    """A model's graph, a body of a branch or a loop, or one variant of an any-type graph."""

    title: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    parts: tuple[StretchReport | KernelReport, ...]

    @property
    def kernels(self) -> tuple[KernelReport, ...]:
        """Its own, in order, without those within their bodies."""
        return tuple(it for part in self.parts for it in (part.kernels if isinstance(part, StretchReport) else (part,)))

    def lines(self) -> list[str]:
        lines = [line for part in self.parts for line in part.lines()]
        return [self.title, *_indented(lines, 4)] if self.title else lines


@dataclass(frozen=True)
class Report:
    """`str(report)` is `explain()`."""

    signature: Signature
    """Its `inputs`, `outputs`, `optional` inputs, `metadata`, and the counts of its own `operators`."""
    graph: GraphReport
    from_cache: bool = False
    """Whether the program was opened from a folder, and not compiled."""
    cache_note: str = ""
    """What became of `cache`, where that was given."""
    padding: tuple[str, ...] = ()
    """How much of a padded batch is left out, and which nodes need the rest."""
    with_state: tuple[GraphReport, ...] = ()
    """What runs instead of `graph` for states whose caches are extended in place."""

    @property
    def kernels(self) -> tuple[KernelReport, ...]:
        """All of them, within control flow too."""
        return tuple(_within(self.graph))

    @property
    def fallbacks(self) -> tuple[KernelReport, ...]:
        return tuple(kernel for kernel in self.kernels if kernel.fallback)

    def __str__(self) -> str:
        sides = (("input", self.signature.inputs), ("output", self.signature.outputs))
        heading = [f"{side} {name!r}: {type}" for side, types in sides for name, type in types.items()]
        cache = [f"cache: {self.cache_note}"] if self.cache_note else []
        padding = [f"padding: {note}" for note in self.padding]
        graphs = [line for graph in (self.graph, *self.with_state) for line in graph.lines()]
        return "\n".join(map(printable, [*heading, *cache, *padding, *graphs]))


def report_graph(program: Program, title: str = "") -> GraphReport:
    parts: list[StretchReport | KernelReport] = []
    for part in program.parts:
        if not isinstance(part, Stretch):
            parts.append(_report_row(program, part))
        elif program.merged:
            parts.append(_report_stretch(program, part))
        else:
            parts.extend(_report_row(program, row) for row in part.rows)
    return GraphReport(title, program.inputs, program.outputs, tuple(parts))


def report_variants(name: str, variants: Iterable[tuple[Key, Program]]) -> KernelReport:
    """An any-type graph, with a body for each key that it has been compiled for."""
    summary = f"any-type graph from {name}, compiled when a run shows its types"
    bodies = (report_graph(it, f"  for {', '.join(str(seen) for seen in key if seen)}:") for key, it in variants)
    return KernelReport("any_type", "", (), (), (), (), summary=(summary,), bodies=tuple(bodies))


def _report_stretch(program: Program, stretch: Stretch) -> StretchReport:
    kernels = {row: _report_row(program, row) for row in stretch.rows}
    launches = []
    for row in stretch.launches:
        if row.members:
            kernel = program.kernel_of(row)
            launches.append(LaunchReport(tuple(kernels[it] for it in row.members), kernel.name, kernel.note))
        else:
            launches.append(LaunchReport((kernels[row],)))
    return StretchReport(tuple(kernels.values()), tuple(launches))


def _report_row(program: Program, row: OpRuntimeInfo) -> KernelReport:
    results = tuple(
        f"{type or 'any'}" + (f" {layout}" if layout.order else "")
        for type, layout in zip(program.types_of(row.outputs), row.output_formats, strict=True)
    )
    remarks = row.note.split("; ")
    plain = KernelReport(
        name=row.operator,
        device=row.device,
        results=results,
        nodes=row.origins,
        reads=row.inputs,
        gives=row.outputs,
        compute_dtype=row.compute_dtype,
        fallback="; ".join(it for it in remarks if not it.startswith(STAYS_FLOAT32)),
        stays_float32="; ".join(it.removeprefix(STAYS_FLOAT32) for it in remarks if it.startswith(STAYS_FLOAT32)),
    )
    match row.action:
        case RunKernel():
            kernel = program.kernel_of(row)
            precision = "" if row.compute_dtype is None else f"computes in {row.compute_dtype}"
            line = f"{kernel.name} on {row.device} -> {', '.join(results)}{_remarks(precision, row.note, kernel.note)}"
            nodes = [f"    for {', '.join(map(str, row.origins))}"] if row.origins else []
            return replace(plain, name=kernel.name, note=kernel.note, summary=(line, *nodes))
        case Branch(if_true, if_false, _):
            bodies = report_graph(if_true, f"if, for {row.place}:"), report_graph(if_false, "else:")
            return replace(plain, bodies=bodies)
        case Repeat(body, _):
            return replace(plain, bodies=(report_graph(body, f"loop, for {row.place}:"),))
        case Specialise(template):
            variants = report_variants(row.place, program.templates[template].variants.items())
            return replace(plain, summary=variants.summary, bodies=variants.bodies)
        case Transfer(source):
            line = f"copy from {source} to {row.device} of {_name_copied(program, row)}, {results[0]}"
            return replace(plain, summary=(line,))
        case PluginActor(_, description):
            return replace(plain, summary=description)
    return replace(plain, summary=(f"{row.operator} for {row.place}",))


def _name_copied(program: Program, copy: OpRuntimeInfo) -> str:
    """A copy has the origins of the kernel that made its tensor."""
    (slot,) = copy.inputs
    name = program.slots[slot].name
    if slot in program.inputs:
        return f"input {name!r}" if name else f"input {program.inputs.index(slot)}"
    return repr(name) if name else f"the result of {copy.place}"


def _within(graph: GraphReport) -> Iterator[KernelReport]:
    for kernel in graph.kernels:
        yield kernel
        for body in kernel.bodies:
            yield from _within(body)


def _indented(lines: Iterable[str], width: int) -> list[str]:
    return [" " * width + line for line in lines]


def _remarks(*notes: str) -> str:
    return "".join(f" ({note})" for note in notes if note)
