"""The check's flags as people type them. Each raises ``ValueError`` with what is needed."""

import re

import torch

from .. import _options
from .._dispatch import BACKENDS
from .._verify.case import MaskKind
from .rows import DTYPES, MASKS

_DTYPE_NAMES = {
    spelling: name
    for name, dtype in DTYPES.items()
    for spelling in (name, str(dtype), str(dtype).removeprefix("torch."))
} | {"half": "fp16", "float": "fp32", "double": "fp64"}


def dtype(text: str) -> str:
    return _options.one_of("it", _DTYPE_NAMES.get(text.strip().lower(), text), tuple(DTYPES))


def mask(text: str) -> MaskKind:
    return MASKS[_options.one_of("it", text, tuple(MASKS))]


def backends(texts: list[str]) -> list[str]:
    names = (name for text in texts for name in text.split(","))
    return list(dict.fromkeys(_options.one_of("it", name, tuple(BACKENDS)) for name in names))


def device(text: str) -> torch.device:
    spelled = text.strip().lower()
    if spelled == "cpu":
        return torch.device("cpu")
    index, count = spelled.removeprefix("cuda:"), torch.cuda.device_count()
    if not (index.isdecimal() and int(index) < count):
        raise ValueError(
            f"it must be cpu or the index of a GPU, of which {count} are here, got {text!r}"
        )
    return torch.device("cuda", int(index))


def window(text: str) -> tuple[int | None, int | None]:
    words = [word.strip().lower() for word in text.strip(" ()[]").split(",")]
    if len(words) != 2 or not all(re.fullmatch(r"\d+|-1|none|", word) for word in words):
        raise ValueError(
            f"it must be LEFT,RIGHT, with -1 for an open side, got {text!r}. For 1024 keys with "
            "the query's own write 1023,0, and for 1024 keys before it 1024,0"
        )
    left, right = (int(word) if word.isdecimal() else None for word in words)
    return left, right
