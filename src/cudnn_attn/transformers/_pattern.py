"""What a mask function of transformers means, found by calling it on symbols.

The compiler can follow that, though it cannot look into a closure.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Pattern(NamedTuple):
    """The conditions on a query at ``q`` and a key at ``k``. None is no condition."""

    left: int | None = None  # k >= q - left
    right: int | None = None  # k <= q + right
    documents: Tensor | None = None  # (B, S): both have the same number here
    chunk: int | None = None  # both are in one chunk of so many tokens
    by_position: bool = False  # the others compare position ids, and not slots


def recognise(mask_function: Callable[..., Any], slots: int) -> Pattern | None:
    """A band within documents that says the same of the first ``slots``, or None."""
    try:
        with _Lookups():
            found = mask_function(_Symbol("b"), _Symbol("h"), _Symbol("q"), _Symbol("k"))
    except (TypeError, AttributeError):
        return None
    if not isinstance(found, _Condition):
        return None
    pattern = found.pattern
    if pattern.chunk is not None and (pattern.by_position or slots > pattern.chunk):
        return None
    # Position ids run with the slots inside a document.
    return None if pattern.by_position and pattern.documents is None else pattern


class _Condition:
    device = None

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def to(self, device: None) -> "_Condition":
        return self

    def __bool__(self) -> bool:
        raise TypeError("a branch on a condition")

    def __and__(self, other: "_Condition") -> "_Condition":
        a, b = self.pattern, other.pattern
        left, right, documents, chunk = map(_either, a[:4], b[:4])
        return _Condition(Pattern(left, right, documents, chunk, a.by_position or b.by_position))


def _either(a: Any, b: Any) -> Any:
    if a is not None and b is not None:
        raise TypeError("two conditions of one kind")
    return b if a is None else a


class _Symbol:
    """An expression, with ``n`` for its one number, and the table that its indices went through."""

    def __init__(self, text: str, n: Any = None, table: Tensor | None = None) -> None:
        self.text, self.n, self.table = text, n, table

    def new_ones(self, shape: tuple[()], dtype: torch.dtype) -> _Condition:
        return _Condition(Pattern())

    def __abs__(self) -> "_Symbol":
        return _Symbol(f"|{self.text}|", self.n, self.table)

    def __sub__(self, other: Any) -> "_Symbol":
        return self._joined("-", other)

    def __floordiv__(self, other: Any) -> "_Symbol":
        return self._joined("//", other)

    def __le__(self, other: Any) -> _Condition:
        return self._joined("<=", other)._meaning()

    def __gt__(self, other: Any) -> _Condition:
        return self._joined(">", other)._meaning()

    def __ge__(self, other: Any) -> _Condition:
        return self._joined(">=", other)._meaning()

    def __eq__(self, other: Any) -> Any:
        return self._joined("==", other)._meaning()

    def _joined(self, operator: str, other: Any) -> "_Symbol":
        if isinstance(other, int):
            other = _Symbol("n", other, self.table)
        if not (self.n is None or other.n is None or self.n == other.n):
            raise TypeError("two numbers")
        if other.table is not self.table and other.text != "start":
            raise TypeError("two tables")
        n = other.n if self.n is None else self.n
        return _Symbol(f"({self.text} {operator} {other.text})", n, self.table)

    def _meaning(self) -> _Condition:
        text, n, by_position = self.text, self.n, self.table is not None
        if text == "(q >= n)" and n == 0:
            return _Condition(Pattern())
        if text == "(k <= q)":
            return _Condition(Pattern(right=0, by_position=by_position))
        if text == "(k > (q - n))" and n > 0:
            return _Condition(Pattern(left=n - 1, by_position=by_position))
        if text == "(|(q - k)| <= n)" and n >= 0:
            return _Condition(Pattern(left=n, right=n, by_position=by_position))
        if text == "(q == k)" and by_position:
            return _Condition(Pattern(documents=self.table))
        if text == "(((k - start) // n) == ((q - start) // n))":
            return _Condition(Pattern(chunk=n, by_position=by_position))
        raise TypeError(f"{text} is no known condition")


class _Lookups(torch.overrides.TorchFunctionMode):
    """Lets a symbol index a tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func != Tensor.__getitem__:
            raise TypeError("only lookups are known")
        table, index = args
        if isinstance(index, _Symbol) and index.text == "b":
            return _Symbol("start")  # of a row's first chunk
        if isinstance(index, tuple) and len(index) == 2:
            row, token = index
            if row.text == "b" and token.text in ("q", "k") and token.table is None:
                return _Symbol(token.text, table=table)
        raise TypeError("no known lookup")
