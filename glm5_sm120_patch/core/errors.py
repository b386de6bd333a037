"""The error that stops an engine which we cannot serve correctly, and its wording."""

from __future__ import annotations

TYPE_CHECKING = False  # every process imports this file, and collections takes milliseconds
if TYPE_CHECKING:
    from collections.abc import Iterable

PREFIX = "glm5_sm120_patch: "


class Refusal(RuntimeError):
    """The message names the cause and the fix."""

    def __str__(self) -> str:
        return PREFIX + super().__str__()


def some_of(names: Iterable[str], shown: int = 3) -> str:
    listed = list(names)
    rest = f" and {len(listed) - shown:,} more" if listed[shown:] else ""
    return ", ".join(listed[:shown]) + rest


def summarise(error: BaseException) -> str:
    """The root cause in one line; Triton wraps it in pages of source."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1].strip()}"[:200]
