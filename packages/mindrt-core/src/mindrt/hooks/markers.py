"""The decorators that tie a function to mindrt's hooks."""

import pluggy

PROJECT = "mindrt"
"""The name of the hooks, and of the entry-point group in which plugins are found."""

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)
