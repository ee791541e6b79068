"""Clean-up that cannot swallow Ctrl-C.

Python handles a signal in whatever Python code runs next, and discards an exception that leaves a `__del__` or a weak
reference's callback. The collector may run those within any run. So mindrt has no `__del__`, uses neither
`weakref.finalize` nor the weak containers, and gives its weak references only built-in functions to call.
"""

import weakref
from collections.abc import Callable
from functools import partial
from itertools import starmap

_waiting: dict[object, tuple[weakref.ref[object], ...]] = {}


def finalize(target: object, builtin: Callable[..., object], *arguments: object) -> None:
    """Call `builtin(*arguments)` when `target` goes."""
    key = object()
    # A callback is passed its reference, which `next` and `pop` take as a default that they do not need.
    call = partial(next, starmap(builtin, [arguments]))
    _waiting[key] = (weakref.ref(target, call), weakref.ref(target, partial(_waiting.pop, key)))
