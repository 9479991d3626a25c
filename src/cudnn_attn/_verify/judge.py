"""The one rule for a right result: within twice the error of plain PyTorch attention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _dropout
from .._memory import Layout, to_bhsd
from .reference import reference

RESULTS = ("out", "lse", "dq", "dk", "dv")
SEED = 1234  # a call with dropout is judged as if it came after torch.manual_seed(SEED)

_LEARNED = {"attn_mask": "dmask", "sinks": "dsinks"}

Attention = Callable[..., tuple[Tensor, Tensor]]


class WrongResultError(AssertionError):
    pass


def differentiate(
    attention: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dout: Tensor,
    *,
    through_lse: bool = False,
    **options: Any,
) -> dict[str, Tensor]:
    """With the gradient of each option that requires one. That of ``lse`` is taken from dout."""
    leaves = {name: x.detach().requires_grad_() for name, x in (("dq", q), ("dk", k), ("dv", v))}
    qkv = list(leaves.values())
    if "block_table" in options:
        qkv[1:] = leaves.pop("dk").detach(), leaves.pop("dv").detach()
    for name, x in learned(options).items():
        options[name] = leaves[_LEARNED[name]] = x.detach().requires_grad_()
    out, lse = attention(*qkv, **options)
    ends, given = [out], [dout]
    if through_lse:
        ends, given = [out, lse], [dout, dout[..., 0].to(lse.dtype)]
    if out.requires_grad:
        gradients = torch.autograd.grad(ends, list(leaves.values()), given, materialize_grads=True)
    else:  # the reference, on a batch with no sequence
        gradients = tuple(map(torch.zeros_like, leaves.values()))
    return {"out": out.detach(), "lse": lse.detach(), **dict(zip(leaves, gradients, strict=True))}


def learned(options: dict[str, Any]) -> dict[str, Tensor]:
    given = {name: options.get(name) for name in _LEARNED}
    return {name: x for name, x in given.items() if isinstance(x, Tensor) and x.requires_grad}


def dropout_seed(device: torch.device) -> Tensor:
    return _dropout.draw_seed(device, torch.Generator(device).manual_seed(SEED))


def _layout(q: Tensor, options: dict[str, Any]) -> Layout:
    return "thd" if q.ndim == 3 else options.get("layout", "bhsd")


def for_the_reference(inputs: Sequence[Tensor], options: dict[str, Any]) -> dict[str, Any]:
    """``options``, with the weights that dropout keeps."""
    if not (p := options.get("dropout_p")):
        return options
    q, k = (to_bhsd(x.shape, _layout(x, options)) for x in inputs[:2])
    keys = k[2] * max(map(len, options.get("block_table", [[0]])), default=0)
    hashes = _dropout.hashes(dropout_seed(inputs[0].device), *q[:3], keys)
    return options | {"kept": _dropout.is_kept(*hashes, p)}


def widened(options: dict[str, Any]) -> dict[str, Any]:
    """In float64, so that their gradients are not rounded."""

    def wide(name: str, x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return x
        lowest = (x == torch.finfo(x.dtype).min) & (name == "attn_mask")
        return x.detach().double().masked_fill(lowest, -torch.inf).requires_grad_(x.requires_grad)

    return {name: wide(name, x) for name, x in options.items()}


class Expected:
    """The true results, and how far a backend may be from each."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        options: dict[str, Any],
        attention: Attention = reference,
        *,
        through_lse: bool = False,
    ) -> None:
        def compute(dtype: torch.dtype, options: dict[str, Any]) -> dict[str, Tensor]:
            tensors = [x.to(dtype) for x in inputs]
            return differentiate(attention, *tensors, through_lse=through_lse, **options)

        self.dtype, options = inputs[0].dtype, for_the_reference(inputs, options)
        self._dtypes = {_LEARNED[name]: x.dtype for name, x in learned(options).items()}
        self._dtypes["lse"] = torch.promote_types(self.dtype, torch.float32)
        self.exact = compute(torch.float64, widened(options))
        # The reference cannot show its own error in float64: that is float32's, scaled down.
        narrow = torch.float32 if self.dtype == torch.float64 else self.dtype
        ratio = torch.finfo(self.dtype).eps / torch.finfo(narrow).eps
        plain = compute(narrow, options)
        self.plain_error = {name: (plain[name] - x) * ratio for name, x in self.exact.items()}
        if "dsinks" in self.exact:
            error = self._rounding_behind_dsinks(inputs[3], options)
            self.plain_error["dsinks"] = self.plain_error["dsinks"].abs().maximum(error)

    def _rounding_behind_dsinks(self, dout: Tensor, options: dict[str, Any]) -> Tensor:
        """A few sums are no sample of an error. This is what one ulp of each ``out`` adds up to."""
        out, lse = self.exact["out"], self.exact["lse"]
        by_head = 1 if _layout(out, options) == "bhsd" else out.ndim - 2
        sizes, lse = (x.movedim(by_head, -1) for x in ((out * dout).norm(dim=-1), lse))
        shares = ((options["sinks"].detach() - lse).exp() * sizes).masked_fill(lse.isneginf(), 0)
        return torch.finfo(self.dtype).eps * shares.flatten(0, -2).norm(dim=0)

    def check(self, results: dict[str, Tensor]) -> None:
        for name, got in results.items():
            if problem := self._problem(name, got):
                raise WrongResultError(f"{name} {problem}")

    def _problem(self, name: str, got: Tensor) -> str | None:
        accumulator, exact = torch.promote_types(self.dtype, torch.float32), self.exact[name]
        if (got.shape, got.dtype) != (exact.shape, self._dtypes.get(name, self.dtype)):
            return f"is {got.dtype} with the shape {tuple(got.shape)}"
        if exact.numel() == 0:
            return None
        blind = exact.isneginf()
        stray = got.isneginf() != blind
        if name in ("out", "dq"):
            stray |= self.exact["lse"].isneginf()[..., None] & (got != 0)
        measures = torch.stack([got - exact, self.plain_error[name], exact]).masked_fill_(blind, 0)
        largest = torch.cat([measures.abs_().flatten(1).amax(1), stray.any()[None]])
        error, plain_error, size, strays = largest.tolist()
        # Plain attention can be exact by luck, so it is charged at least the rounding of the
        # result and of the sums behind it.
        rounding = torch.finfo(got.dtype).eps / 2 * size
        rounding += 32 * torch.finfo(accumulator).eps * max(size, 1)
        allowed = 2 * max(plain_error, rounding)
        if not error <= allowed:
            return f"is off by {error:.3g}, and {allowed:.3g} is allowed"
        return "is wrong in rows that see no key" if strays else None
