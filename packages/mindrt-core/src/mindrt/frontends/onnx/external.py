"""Opens the files that hold a model's external data, and no others: the paths in a model are not to be trusted."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path, PurePath, PureWindowsPath

from mindrt.errors import ModelError
from mindrt.frontends.onnx.weights import Span


class ExternalData:
    """The external data of a model in memory, which has only what comes with it, by location."""

    def __init__(self, contents: Mapping[str, bytes] | None = None) -> None:
        self._contents = contents or {}
        self.files: dict[str, os.stat_result] = {}
        """The status of each file that has been read, from before it was, by its location."""
        self._taken: Counter[Hashable] = Counter()

    def span(self, what: str, entries: dict[str, str], expected: int) -> Span:
        """The data of the tensor `what`, from its `external_data` entries."""
        location = entries.get("location", "")
        where = f"{what} keeps its data in {location!r}"
        identity, whole = self._find(location, where)
        offset = _count(entries, "offset", where)
        length = _count(entries, "length", where) or expected  # some writers give 0 for a length that they do not know
        if offset + length > whole.length:
            raise ModelError(
                f"{where}, at bytes {offset} to {offset + length}, past the end of that file of {whole.length} bytes. "
                "Its download may have been cut short."
            )
        # Ranges may overlap, but a small file must not be able to stand for endless weights.
        self._taken[identity] += length
        if self._taken[identity] > 2 * whole.length:
            raise ModelError(f"{where}, in a range that overlaps those of other tensors.")
        return Span(whole.file, offset, length)

    def _find(self, location: str, where: str) -> tuple[Hashable, Span]:
        """A file, after something that is equal for all the locations that name it."""
        if location not in self._contents:
            raise ModelError(f"{where}, but a model in memory has no folder to look in. Load it by its path.")
        return location, Span.of(self._contents[location])


class ExternalFiles(ExternalData):
    """The files beside a model. One is open at a time, since some models have a file for each tensor."""

    def __init__(self, model: Path, fetch: Callable[[str], object] | None = None) -> None:
        """`fetch` brings a file that is missing from the model's folder."""
        super().__init__()
        self._fetch = fetch
        self._folder = Path(os.path.realpath(model.parent))
        self._linked_folder = Path(os.path.realpath(model)).parent
        """Where the model really lies if it is a link. Links to its data may lead there too."""
        self._last: tuple[Path, Span] | None = None

    def _find(self, location: str, where: str) -> tuple[Hashable, Span]:
        path = self._resolve(location, where)
        span = self._open(path, where)
        self.files.setdefault(location, os.fstat(span.file.fileno()))
        return path, span

    def _resolve(self, location: str, where: str) -> Path:
        if PurePath(location).is_absolute() or PureWindowsPath(location).anchor:
            raise ModelError(f"{where}, an absolute path. External data must lie within the model's folder.")
        if not location or "\0" in location:
            raise ModelError(f"{where}, which is no file name.")
        named = Path(os.path.normpath(self._folder / location))
        if self._fetch and named.is_relative_to(self._folder) and not os.path.exists(named):
            self._fetch(location)
        path = Path(os.path.realpath(named))
        inside = (
            path.is_relative_to(self._folder)
            or path.is_relative_to(self._linked_folder)
            or path.parent == _hub_blobs(self._folder)
        )
        if not (inside and named.is_relative_to(self._folder)):
            raise ModelError(f"{where}, which leads out of the model's folder. External data must lie within it.")
        return path

    def _open(self, path: Path, where: str) -> Span:
        if self._last is None or self._last[0] != path:
            self.close()
            try:
                if not path.is_file():
                    raise ModelError(f"{where}, but there is no such file beside the model.")
                self._last = path, Span(path.open("rb"), 0, path.stat().st_size)
            except OSError as error:
                raise ModelError(f"{where}, which cannot be read: {error.strerror}.") from error
            refuse_pointer(self._last[1], f"{where}, which")
        return self._last[1]

    def close(self) -> None:
        if self._last:
            self._last[1].file.close()
        self._last = None


def refuse_pointer(file: Span, subject: str) -> None:
    if file.read(0, min(file.length, 32)).startswith(b"version https://git-lfs"):
        raise ModelError(f"{subject} is a Git LFS pointer, not the file that it stands for. Run `git lfs pull`.")


def _hub_blobs(folder: Path) -> Path | None:
    """Where the Hugging Face cache keeps the files that `<repository>/snapshots/<revision>/` links to."""
    for parent in folder.parents:
        if parent.name == "snapshots" and "--" in parent.parent.name:
            return parent.parent / "blobs"
    return None


def _count(entries: dict[str, str], key: str, where: str) -> int:
    text = entries.get(key, "0")
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise ModelError(f"{where}, but its {key} is {text[:40]!r}, not a number of bytes.")
    return int(text)
