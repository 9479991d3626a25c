"""The library's exceptions and warnings."""

from collections.abc import Mapping, Sequence


class UnsupportedError(NotImplementedError):
    """The call is valid, but no allowed backend can serve it.

    ``reasons`` maps each backend's name to why it cannot; an empty list means that it can.
    """

    def __init__(self, summary: str, reasons: Mapping[str, Sequence[str]] | None = None) -> None:
        self.reasons = {name: list(why) for name, why in (reasons or {}).items()}
        super().__init__(summary + list_reasons(self.reasons))


class PlanMissError(RuntimeError):
    """No cached plan covers the call, and none may be built now."""


class RebuildWarning(UserWarning):
    """Plans keep being built, because something in the calls keeps changing."""


class FallbackWarning(UserWarning):
    """A GPU call ran on the slow ``torch`` backend, or cuDNN is missing."""


class WrongPlanWarning(UserWarning):
    """A plan did not match the reference on this machine, and is not used."""


def list_reasons(reasons: Mapping[str, Sequence[str]]) -> str:
    return "".join(f"\n  {name}: {reason}" for name, why in reasons.items() for reason in why)
