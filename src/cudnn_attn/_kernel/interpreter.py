"""A kernel on the CPU, in Triton's interpreter, behind the same launcher as on a GPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._tensor_maps import View
from .signature import STRUCT_CODES, Kernel, function_and_parameters, nested


class Interpreted:
    def __init__(self, kernel: Kernel) -> None:
        self._function, self._parameters = function_and_parameters(kernel)
        self._constants = dict(kernel.constants)

    def __call__(
        self, grid: tuple[int, int, int], arguments: Sequence[Any], views: Sequence[View] = ()
    ) -> None:
        import numpy as np

        function, parameters, values = self._function, self._parameters, {}
        passed = [each for each in parameters if not each.block and each.kind != "constexpr"]
        for each, value in zip(passed, arguments, strict=True):
            assert each.multiple == 1 or value % each.multiple == 0
            values[each] = _scalar(each.kind, value)
        for each, view in zip([each for each in parameters if each.block], views, strict=True):
            values[each] = _mapped(values[passed[view.argument]], view, each.block)
        with np.errstate(all="ignore"):  # a GPU does not warn of infinities either
            function[grid](**nested(function, list(map(values.get, parameters))), **self._constants)

    def prepared(self, grid: tuple[int, int, int], arguments: Sequence[Any]) -> Callable[[], None]:
        return partial(self, grid, arguments)


def _scalar(kind: str, value: float) -> Any:
    import numpy as np
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    dtype, data = tl.str_to_ty(kind, None), np.array([value], STRUCT_CODES.get(kind, "Q"))
    return tl.tensor(TensorHandle(data, dtype), dtype)


def _mapped(address: Any, view: View, block: tuple[int, ...]) -> Any:
    import triton.language as tl
    from triton._C.libtriton.ir import PADDING_OPTION
    from triton.runtime.interpreter import interpreter_builder

    shape = [_scalar("i32", n) for n in view.shape]
    strides = [_scalar("i64", n) for n in view.strides]
    handles = [[n.handle for n in side] for side in (shape, strides)]
    handle = interpreter_builder.create_make_tensor_descriptor(
        address.handle, *handles, list(block), True, PADDING_OPTION.PAD_ZERO
    )
    kind = tl.block_type(address.dtype.element_ty, list(block))
    return tl.tensor_descriptor(handle, shape, strides, kind)
