"""PyTorch's autocast state, for any kind of device."""

import torch


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast gives attention on ``device``, or None where it is off."""
    kind = device.type
    # PyTorch 2.11 cannot trace the question, so the usual devices are not asked it.
    available = kind in ("cuda", "cpu") or (
        kind != "meta" and torch.amp.is_autocast_available(kind)
    )
    if available and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None
