"""Heads are exchanged for tokens, so each rank attends to the whole batch with some heads."""

from typing import Any

from torch import Tensor

from .. import _terms, sdpa
from .._memory import with_heads_for
from ._ranks import Ranks


def attend(q: Tensor, k: Tensor, v: Tensor, ranks: Ranks, options: dict[str, Any]) -> Any:
    head, token = ranks.head, ranks.token
    k, v = (with_heads_for(ranks.count, x, head) for x in (k, v))
    terms = _terms.parse_terms(None, options.get("alibi_slopes"), options.get("sinks"), None, None)
    own = {_terms.ARGUMENTS[name]: x.chunk(ranks.count, -1)[ranks.own] for name, x in terms.items()}
    options = options | own
    result = sdpa(*(ranks.exchange(x, head, token) for x in (q, k, v)), **options)
    if options.get("return_lse"):
        return tuple([ranks.exchange(x, token, head) for x in result])
    return ranks.exchange(result, token, head)
