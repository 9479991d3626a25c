"""Finds the document boundaries that `position_ids` or `cu_seq_lens_q` describe."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import Packing, UnsupportedError
from ._padding import may_read

VARLEN_KEYWORDS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


class Pack(NamedTuple):
    """A batch in which some row holds several documents, or may, unless `is_known`."""

    starts: Tensor  # (B, S): True at the first token of each document
    is_known: bool  # `starts` was read, and is on the host
    cu_seqlens: Tensor | None = None
    max_seqlen: int | None = None

    def reject(self, model_name: str, reason: str, condition: Tensor | bool = True) -> None:
        """Raise if `condition` holds. If `starts` cannot be read, assert on the device instead."""
        message = (
            f"cudnn_attn cannot keep packed documents apart in {model_name}: {reason}. Pass a "
            "padded batch with one document in each row. If each row is one sequence whose "
            "position_ids restart, call register(split_documents=False)."
        )
        if not self.is_known:
            torch._assert_async(~((self.starts.sum(1) > 1).any() & condition), message)
        elif condition:
            raise UnsupportedError(message)

    def compute_position_ids(self) -> Tensor:
        index = torch.arange(self.starts.shape[1], device=self.starts.device)
        return index - (index * self.starts).cummax(1).values

    def split_into_chunks(self, chunk_size: int) -> "Pack":
        return Pack(self.compute_position_ids() % chunk_size == 0, self.is_known)

    def compute_document_mask(self, key_count: int, device: torch.device) -> Tensor:
        """`(B, 1, S, key_count)`: True where the query and the key are in one document."""
        query_count = self.starts.shape[1]
        starts = torch.nn.functional.pad(self.starts, (0, key_count - query_count))
        document_ids = starts.cumsum(1).clamp(min=1).to(device)
        return document_ids[:, None, :query_count, None] == document_ids[:, None, None, :]


def find_pack(
    shape: tuple[int, int],
    device: torch.device,
    position_ids: Any,
    keywords: Mapping[str, Any],
    keep: Tensor | None,
) -> Pack | None:
    """`cu_seq_lens_q` in `keywords` overrides `position_ids`. `keep` is False at padding."""
    cu_seqlens, max_seqlen = keywords.get("cu_seq_lens_q"), None
    if cu_seqlens is None and not describes_tokens(position_ids, shape):
        return None
    is_known = may_read(device)
    device = torch.device("cpu") if is_known else device
    if cu_seqlens is None:
        position_ids = position_ids.to(device).long()
        if is_known and (position_ids.diff() == 1).all():
            return None
    keep = None if keep is None else keep.to(device).bool().expand(shape)
    if cu_seqlens is None:
        starts = _find_starts(position_ids, shape, keep)
    else:
        cu_seqlens = torch.as_tensor(cu_seqlens)
        offsets = cu_seqlens.to(device)
        if is_known:
            is_padded = keep is not None and not keep.all()
            _check_cu_seqlens(offsets, keywords, shape[0] * shape[1], is_padded)
        starts = offsets.new_zeros(shape[0] * shape[1] + 1, dtype=torch.bool)
        starts = starts.index_fill(0, offsets.long().clamp(0, len(starts) - 1), True)
        starts = starts[:-1].view(shape)
        if not isinstance(keywords.get("max_length_q"), Tensor):  # reading it is a graph break
            max_seqlen = keywords.get("max_length_q")
    starts = mark_starts(starts.cumsum(1), keep)
    if is_known and (starts.sum(1) <= 1).all():
        return None
    return Pack(starts, is_known, cu_seqlens, max_seqlen)


def describes_tokens(position_ids: Any, shape: tuple[int, int]) -> bool:
    """Whether `position_ids` is `(S,)`, `(B, S)` or M-RoPE's `(axes, B, S)`, with S > 1."""
    if not isinstance(position_ids, Tensor) or not 1 <= position_ids.ndim <= 3:
        return False
    row_count = position_ids.shape[-2] if position_ids.ndim > 1 else 1
    matches = position_ids.shape[-1] == shape[1] and (row_count == 1 or row_count == shape[0])
    return matches and shape[1] > 1 and not position_ids.is_floating_point()


def mark_starts(document_ids: Tensor, keep: Tensor | None) -> Tensor:
    """True at each document's first token that is not padding."""
    if keep is None:
        return document_ids.diff(prepend=document_ids[:, :1] - 1) != 0
    previous_ids = _gather_previous(document_ids, keep)
    return ((document_ids != previous_ids) | (keep.cumsum(1) == 1)) & keep


def _gather_previous(values: Tensor, keep: Tensor) -> Tensor:
    """The value at the last earlier token that is not padding, or else at index 0."""
    index = torch.arange(values.shape[1], device=values.device)
    last_index = (index * keep).cummax(1).values
    return values.gather(1, torch.nn.functional.pad(last_index, (1, 0))[:, :-1])


def _find_starts(ids: Tensor, shape: tuple[int, int], keep: Tensor | None) -> Tensor:
    """Ids with gaps, a permutation and a non-decreasing grid describe one document."""
    if ids.ndim == 3 and ids.shape[0] not in (1, 4):  # with 4 axes, the first is the text's
        return (ids == 0).all(0).expand(shape)
    ids = (ids[0] if ids.ndim == 3 else ids).expand(shape)
    keep = torch.ones_like(ids, dtype=torch.bool) if keep is None else keep
    index = torch.arange(shape[1], device=ids.device)
    has_previous = keep & (keep.cumsum(1) > 1)
    step = ids - _gather_previous(ids, keep)
    decreases = has_previous & (step < 0)

    # A trailing run of one id may be padding that no attention_mask marks.
    last_id = ids.gather(1, (index * keep).amax(1, keepdim=True))
    in_tail = ((ids != last_id) & keep).flip(1).cumsum(1).flip(1) == 0
    min_id = ids.masked_fill(in_tail | ~keep, torch.iinfo(ids.dtype).max).amin(1, keepdim=True)
    restarts = has_previous & (ids <= min_id)
    jumps = has_previous & keep.roll(1, 1) & (step != 1) & ~restarts
    counts_up = ~(jumps & ~in_tail).any(1, keepdim=True)

    sorted_ids = ids.where(keep, ids.amax() + 1 + index).sort(1).values
    has_duplicates = (sorted_ids.diff() == 0).any(1, keepdim=True)
    is_packed = counts_up & restarts.any(1, keepdim=True)
    is_packed = is_packed | (has_duplicates & decreases.any(1, keepdim=True))
    return is_packed & (restarts | decreases | (jumps & in_tail) | (keep & (ids == 0)))


def _check_cu_seqlens(
    offsets: Tensor, keywords: Mapping[str, Any], token_count: int, is_padded: bool
) -> None:
    Packing(offsets)  # validates the shape and the order
    cu_seqlens_k = keywords.get("cu_seq_lens_k")
    is_shared = cu_seqlens_k is None or cu_seqlens_k is keywords["cu_seq_lens_q"]
    if not is_shared and torch.as_tensor(cu_seqlens_k).tolist() != offsets.tolist():
        raise ValueError("cu_seq_lens_k must equal cu_seq_lens_q: pass a padded batch")
    if is_padded or offsets[-1] != token_count:
        raise ValueError(
            f"cu_seq_lens_q must describe all the {token_count} tokens of a batch with no padding, "
            f"got {int(offsets[-1])} tokens{' and an attention_mask with zeros' * is_padded}"
        )
