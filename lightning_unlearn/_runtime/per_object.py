"""Values that belong to an object without being stored on it."""

import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class Remembered(Generic[T]):
    """A value for each of some objects, for as long as the object lives, and not stored on it."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def get(self, owner: object) -> T | None:
        return self._values.get(id(owner))

    def set(self, owner: object, value: T) -> T:
        if id(owner) not in self._values:
            weakref.finalize(owner, self._values.pop, id(owner), None)
        self._values[id(owner)] = value
        return value
