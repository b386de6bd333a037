"""One thing that the user should know."""

from __future__ import annotations

from typing import NamedTuple

from glm5_sm120_patch.core.errors import Refusal

# Only a problem makes the verdict bad.
LEVELS = PROBLEM, WARNING, UNCHECKED, NOTE = "problem", "warning", "not checked", "note"


class Finding(NamedTuple):
    level: str
    check: str
    message: str


def refused(refusal: Refusal) -> Finding:
    return Finding(PROBLEM, "plan", f"Start-up would refuse: {refusal.args[0]}")
