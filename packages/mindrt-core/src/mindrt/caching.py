"""A bounded cache for things that take long to make."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from mindrt.forking import renew_now_and_after_fork

T = TypeVar("T")
_PATIENCE = 0.02
"""Seconds between a waiting thread's looks at its own deadline."""


class OnceCache(Generic[T]):
    """Makes each entry once, however many threads ask for it at once. A failure is not kept.

    Past `capacity`, the entry that was used longest ago goes.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, T] = {}
        renew_now_and_after_fork(self)

    def renew(self) -> None:
        self._lock = threading.Lock()
        self._making: dict[Hashable, threading.Event] = {}

    def get(self, key: Hashable, make: Callable[[], T], check: Callable[[], object] = lambda: None) -> T:
        """`check` is called while waiting for another thread, and may raise to give up."""
        while True:
            with self._lock:
                if key in self._entries:
                    found = self._entries[key] = self._entries.pop(key)
                    return found
                other = self._making.get(key)
                if other is None:
                    done = self._making[key] = threading.Event()
                    break
            while not other.wait(_PATIENCE):
                check()
        try:
            made = make()
            with self._lock:
                self._entries[key] = made
                if len(self._entries) > self._capacity:
                    del self._entries[next(iter(self._entries))]
            return made
        finally:
            self._making.pop(key, None)
            done.set()

    def discard(self, key: Hashable) -> None:
        """Forget an entry. It takes no lock, since the garbage collector may call it on a thread that holds ours."""
        self._entries.pop(key, None)

    def values(self) -> list[T]:
        with self._lock:
            return list(self._entries.values())
