"""Wraps `forward` and `__init__` of every model class, and transformers' search for packs.

A wrapper on the class, unlike a forward hook, also runs for a direct `model.forward()` call, as
PEFT makes, and adds nothing to the instance for `deepcopy` or `pickle` to carry.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, masking_utils

from .. import UnsupportedError
from ._entry import run_forward, uses_library
from ._pack import mark_starts
from ._scope import SPLIT_DOCUMENTS, state


@cache
def install_hooks() -> None:
    init_subclass = PreTrainedModel.__init_subclass__.__func__

    def init_and_wrap_subclass(cls: type, /, **kwargs: Any) -> None:
        init_subclass(cls, **kwargs)
        _wrap_class(cls)

    PreTrainedModel.__init_subclass__ = classmethod(init_and_wrap_subclass)
    for model_class in _find_subclasses(PreTrainedModel):
        _wrap_class(model_class)
    masking_utils.find_packed_sequence_indices = _wrap_pack_search(
        masking_utils.find_packed_sequence_indices
    )


def _find_subclasses(base: Any) -> set[type]:
    return {x for child in base.__subclasses__() for x in (child, *_find_subclasses(child))}


def _wrap_class(model_class: type) -> None:
    for name, wrap in (("forward", _wrap_forward), ("__init__", _wrap_init)):
        if inspect.isfunction(method := vars(model_class).get(name)):
            setattr(model_class, name, wrap(method))


def _wrap_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    # inspect.signature would evaluate the annotations, which may name a class not yet defined.
    code = getattr(inspect.unwrap(forward), "__code__", forward.__code__)
    parameter_names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]

    def scoped_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not uses_library(getattr(self, "config", None)):
            return forward(self, *args, **kwargs)
        return run_forward(forward, parameter_names, self, args, kwargs)

    # TorchDynamo's recompile limit is per code object, so classes must not share one.
    scoped_forward.__code__ = scoped_forward.__code__.replace()
    return wraps(forward)(scoped_forward)


def _wrap_init(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def checked_init(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            init(self, *args, **kwargs)
        except KeyError as error:
            if not any(error.args == (name,) for name in SPLIT_DOCUMENTS):
                raise
            raise UnsupportedError(
                f"{type(self).__name__} selects its attention class from a fixed table, not "
                f"through transformers' AttentionInterface, so it cannot use {error}: load it with "
                'attn_implementation="eager"'
            ) from error

    return checked_init


def _wrap_pack_search(search: Callable[[Tensor], Tensor | None]) -> Callable[..., Tensor | None]:
    """With no mask and no cache, transformers splits rows wherever an id is not the last plus 1.

    Those boundaries go into the scope's pack, not the mask function: transformers would index
    that function by position id, which moves an overlay such as Gemma 3's image blocks.
    """

    @wraps(search)
    def search_in_scope(position_ids: Tensor) -> Tensor | None:
        scope = state.current.scope
        if scope is not None and not scope.split_documents:
            return None
        if scope is None or scope.pack is None or scope.pack.starts.shape != position_ids.shape:
            return search(position_ids)
        pack = scope.pack
        if pack.cu_seqlens is None and (document_ids := search(position_ids)) is not None:
            starts = mark_starts(document_ids.to(pack.starts.device), None)
            scope.pack = pack._replace(starts=pack.starts | starts)
        return None

    return search_in_scope
