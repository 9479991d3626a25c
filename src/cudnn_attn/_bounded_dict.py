"""A dictionary for caches, whose size is bounded."""

from contextlib import suppress

MAX_ENTRIES = 1024


class BoundedDict[Key, Value](dict[Key, Value]):
    """Drops its oldest entry once it holds over ``MAX_ENTRIES``. Lookups cost nothing extra."""

    def __setitem__(self, key: Key, value: Value) -> None:
        super().__setitem__(key, value)
        while len(self) > MAX_ENTRIES:
            with suppress(RuntimeError):  # another thread changed the size
                self.pop(next(iter(self)), None)
