"""Reading ahead of a program that asks for a checkpoint's tensors one at a time."""

import re
import threading
from collections import deque
from functools import cached_property
from typing import Any

from gpusluice.checkpoint import _tensors
from gpusluice.checkpoint._reader import Checkpoint

# What is read at a time grows from the first to the second, for as long as the requests keep to one order.
LEAST_WINDOW = 4 << 20
MOST_WINDOW = 256 << 20
MOST_TENSORS = 1024
# Threads that share a list ask a little out of its order.
NEARBY = 4


def natural_key(name: str) -> str:
    """Puts `layers.2` before `layers.10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


class Readahead:
    """Gives new tensors. Once they are asked for in stored, sorted or natural order, the next ones come in one call.

    It holds two windows at most, and gives each tensor away once. Any thread may call it.
    """

    def __init__(self, checkpoint: Checkpoint, framework: str) -> None:
        self._checkpoint, self._framework, self._lock = checkpoint, framework, threading.Lock()
        self._destination: Any = None
        self._window = 0
        self._ready: dict[str, Any] = {}
        self._recent: deque[str] = deque(maxlen=2 * NEARBY)
        self._given: set[str] = set()

    def take(self, name: str, device: str) -> Any:
        """The tensor, on `cpu` or `cuda:N`."""
        # torch's allocator ties a tensor to the stream on which it was made.
        destination = device, _tensors.current_stream(device)
        with self._lock:
            if destination != self._destination:
                self._destination, self._window, self._ready = destination, 0, {}
            if name not in self._ready:
                self._keep_one_window()
                self._ready |= self._load_from(name, device)
            self._recent.append(name)
            self._given.add(name)
            return self._ready.pop(name)

    def clear(self) -> None:
        """Drops what nobody has asked for."""
        with self._lock:
            self._ready = {}

    def _keep_one_window(self) -> None:
        """Drops the oldest of what nobody has asked for yet."""
        excess = sum(self._checkpoint._find(name).nbytes for name in self._ready) - MOST_WINDOW
        for name in list(self._ready):
            if excess > 0 or len(self._ready) > MOST_TENSORS:
                excess -= self._checkpoint._find(name).nbytes
                del self._ready[name]

    def _load_from(self, name: str, device: str) -> dict[str, Any]:
        if name in self._given:
            self._given.clear()
        following = self._following(name)
        self._window = min(max(4 * self._window, LEAST_WINDOW), MOST_WINDOW) if following else 0
        names, room = [name], self._window - self._checkpoint._find(name).nbytes
        for other in (other for other in following if other not in self._given and other not in self._ready):
            if (room := room - self._checkpoint._find(other).nbytes) < 0:
                break
            names.append(other)
        if len(names) > 1:
            try:
                return self._checkpoint._load_new(names, {}, self._framework, device)[0]
            except Exception:
                # The fault may lie with a tensor that nobody wants. If not, it comes again below.
                self._window = 0
        return self._checkpoint._load_new([name], {}, self._framework, device)[0]

    def _following(self, name: str) -> list[str]:
        """The names after `name`, in the order that puts most of the recent requests shortly before it."""
        most, following = 0, []
        for order, places in self._orders if self._recent else ():
            gaps = [gap for other in self._recent if 0 < (gap := places[name] - places[other]) <= 2 * NEARBY]
            if len(gaps) > most and min(gaps) <= NEARBY:
                most, following = len(gaps), order[places[name] + 1 : places[name] + MOST_TENSORS]
        return following

    @cached_property
    def _orders(self) -> list[tuple[list[str], dict[str, int]]]:
        stored = self._checkpoint.keys()
        orders = [sorted(stored, key=natural_key), sorted(stored), stored]
        return [(order, {name: place for place, name in enumerate(order)}) for order in orders]
