"""Some models do arithmetic on their mask. To them, ours acts as the eager implementation's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def _delegated(name: str) -> Callable[..., Any]:
    def method(self: "ActsAsEagerMask", *args: Any) -> Any:
        return getattr(self.materialised(), name)(*args)

    return method


class ActsAsEagerMask:
    """A float mask that is made only if the model uses it. ``keeps`` makes it as bools."""

    ndim = 4

    def __init__(
        self,
        keeps: Callable[[], Tensor],
        shape: tuple[int, int, int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.keeps, self.shape, self.dtype, self.device = keeps, shape, dtype, device
        self.tensor: Tensor | None = None  # the model may have written to it

    def materialised(self) -> Tensor:
        if self.tensor is None:
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            self.tensor = zero.where(self.keeps(), torch.finfo(self.dtype).min)
        return self.tensor

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "ActsAsEagerMask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A move between devices, as in a model split over GPUs, is left to the attention call."""
        given = *args, *kwargs.values()
        stays = all(isinstance(x, str | int | torch.device) or x is self.dtype for x in given)
        return self if stays else self.materialised().to(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.materialised(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.materialised, (args, kwargs or {}))
        return func(*args, **kwargs)


for _name in (
    *("getitem", "setitem", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge"),
    *(side + name for side in ("", "r") for name in ("add", "sub", "mul", "truediv", "and", "or")),
):
    setattr(ActsAsEagerMask, f"__{_name}__", _delegated(f"__{_name}__"))
