"""The options that `install` gives every session, and loading a model with them."""

from typing import cast

from mindrt.errors import MindrtError
from mindrt.model import Model, load
from mindrt.options import OptionKeywords, Options

_installed = OptionKeywords()


def set_options(options: OptionKeywords) -> None:
    """They are checked here, since a library may swallow the error of a session."""
    global _installed
    Options.from_keywords(**options)
    _installed = options


def installed_device() -> str | None:
    return _installed.get("device")


def load_model(source: object, own: OptionKeywords) -> Model:
    """One process may hold many models, so `skip_padding` is only for those that have its input."""
    options = own | _installed
    try:
        return load(source, **options)
    except MindrtError:
        rest = dict(options)
        if (mask := rest.pop("skip_padding", None)) is None:
            raise
        model = load(source, **cast("OptionKeywords", rest))
        if mask in model.inputs:
            raise
        return model
