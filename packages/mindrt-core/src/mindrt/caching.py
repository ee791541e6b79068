"""A bounded cache for things that take long to make."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from mindrt.forking import renew_now_and_after_fork

T = TypeVar("T")
_POLL_SECONDS = 0.02
"""The time between a waiting thread's looks at its own deadline."""


class OnceCache(Generic[T]):
    """Makes each entry once, however many threads ask for it at once. A failure is not kept.

    Past `capacity`, the entry that was used longest ago goes.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries = OrderedDict[Hashable, T]()
        renew_now_and_after_fork(self)

    def renew(self) -> None:
        self._lock = threading.Lock()
        self._making: dict[Hashable, threading.Event] = {}

    def get(self, key: Hashable, make: Callable[[], T], check: Callable[[], object] = lambda: None) -> T:
        """`check` is called while waiting for another thread, and may raise to give up."""
        try:
            return self._find(key)
        except KeyError:
            turn = threading.Event()
        # The turn is taken within the `try`, so that Ctrl-C cannot leave others waiting for it for ever.
        try:
            while (other := self._making.setdefault(key, turn)) is not turn:
                if not other.wait(_POLL_SECONDS):
                    check()
            with suppress(KeyError):
                return self._find(key)
            made = make()
            self.put(key, made)
            return made
        finally:
            if self._making.get(key) is turn:
                del self._making[key]
            turn.set()

    def peek(self, key: Hashable) -> T | None:
        """An entry if it is there. This does not count as a use."""
        return self._entries.get(key)

    def put(self, key: Hashable, entry: T) -> None:
        with self._lock:
            self._entries[key] = entry
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)

    def _find(self, key: Hashable) -> T:
        with self._lock:
            self._entries.move_to_end(key)
            return self._entries[key]

    def discard(self, key: Hashable) -> None:
        self._entries.pop(key, None)

    def discard_with(self, key: Hashable, target: object) -> object:
        """Forget an entry when `target` goes, for as long as the result is kept. No Python code runs then."""
        return weakref.ref(target, partial(self._entries.pop, key))

    def items(self) -> list[tuple[Any, T]]:
        with self._lock:
            return list(self._entries.items())

    def values(self) -> list[T]:
        with self._lock:
            return list(self._entries.values())
