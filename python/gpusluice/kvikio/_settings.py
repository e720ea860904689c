"""The `get` and `set` that `defaults` and `cufile_driver` share."""

from collections.abc import Callable
from typing import Any


class ConfigContextManager:
    """What `set` returns. The values are in force already; leaving a `with` block puts the former ones back."""

    def __init__(self, values: dict[str, Any], changes: dict[str, Any]) -> None:
        self._values, self._former = values, {key: values[key] for key in changes}
        values.update(changes)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._values.update(self._former)


def changes_in(config: tuple[Any, ...]) -> dict[str, Any]:
    match config:
        case (dict(changes),):
            return changes
        case (str(key), value):
            return {key: value}
    raise ValueError("Valid arguments are set(config: dict) or set(key: str, value)")


def checked(changes: dict[str, Any], checks: dict[str, Callable[[Any], Any]]) -> dict[str, Any]:
    """All are checked before any is made."""
    return {key: checks[key](value) for key, value in changes.items()}
