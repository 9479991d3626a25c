"""How the copy engine sees each tensor that a kernel maps."""

from ..._memory import Operand
from ..._request import KEY_SIDE
from ..._tensor_maps import View
from .settings import Tiles


def block_of(name: str, tiles: Tiles) -> tuple[int, ...]:
    """Keys come a head at a time, and queries a token at a time with their packed heads."""
    is_key = name in KEY_SIDE
    rows = tiles.rows if is_key == tiles.by_keys else tiles.step
    width = 1 << (tiles.dim - 1).bit_length()
    return (1, 1, rows, width) if is_key else (1, rows // tiles.pack, tiles.pack, width)


def view_of(name: str, x: Operand, argument: int) -> View:
    if name in KEY_SIDE:
        return View(argument, x[:4], x.strides)
    by_batch, by_head, by_token, _ = x.strides
    return View(argument, (x.batch, x.tokens, x.heads, x.dim), (by_batch, by_token, by_head, 1))
