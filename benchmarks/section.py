"""What a section of the benchmarks takes and gives.

A section is a module with `measure(settings: Settings) -> Iterator[Table]`, and a row in `__main__.SECTIONS`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

Cell = str | int | float | None


@dataclass(frozen=True)
class Settings:
    threads: int
    """What every engine is given."""
    quick: bool = False
    """A few seconds a figure: for work on a kernel, not for reporting."""
    names: Sequence[str] = ()
    """The workloads and models asked for. Empty means all."""
    peers: Sequence[str] = ("onnxruntime", "openvino")
    device: str = "cuda"
    """What the section `gpu` measures."""

    def chosen(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.names or name in self.names]


@dataclass
class Table:
    """Floats are shown to three significant digits, and None as an empty cell."""

    title: str
    columns: Sequence[str]
    rows: list[Sequence[Cell]] = field(default_factory=list)
    note: str = ""
    faults: list[str] = field(default_factory=list)
    """Wrong answers seen while measuring. Any of them fails the run; a missed target does not."""
