"""Downloads `hf://org/repo[@revision]/file`, and the external data that the model names, into the hub's cache."""

import posixpath
import re
from pathlib import Path
from urllib.parse import unquote

from mindrt.errors import ModelError, UnsupportedError

SCHEME = "hf://"
_FORM = re.compile(r"hf://(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>refs/\w+/[^/]+|[^/]+))?/(?P<file>.+)")


def download(address: str, beside: str | None = None) -> Path:
    """The file at `address`, or the one named `beside` relative to it. The hub's client shows the progress bar."""
    parts = _FORM.fullmatch(address)
    if parts is None:
        raise ModelError(f"cannot load {address!r}: a hub path has the form hf://org/repo[@revision]/file.")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise UnsupportedError(
            "hf:// paths need the hub's client: install mindrt-core with its extra 'hub'."
        ) from error
    file = posixpath.normpath(posixpath.join(posixpath.dirname(parts["file"]), beside)) if beside else parts["file"]
    revision = parts["revision"] and unquote(parts["revision"])
    try:
        return Path(hf_hub_download(parts["repository"], file, revision=revision))
    except Exception as error:  # The client's errors have no common base, and change with its HTTP library.
        raise ModelError(f"cannot download {file!r} from {parts['repository']!r}: {error}") from error
