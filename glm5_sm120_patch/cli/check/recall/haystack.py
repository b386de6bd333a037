"""A prompt of dull records, with a few facts hidden among them and a question at its end."""

from __future__ import annotations

import random
import re
from dataclasses import dataclass

DEPTHS = (2, 25, 50, 75, 98)  # per cent of the way through the records

_VAULTS = ("amber", "cobalt", "crimson", "ivory", "jade", "olive", "silver", "violet")
_SENTENCE = (
    ("On Monday", "At noon", "After the rain", "Last spring", "Before dawn", "That evening"),
    ("the baker", "a sailor", "the gardener", "our neighbour", "a teacher", "the driver"),
    ("carried", "painted", "counted", "repaired", "borrowed", "cleaned", "sold", "found"),
    ("the chairs", "some baskets", "the old lamps", "a few boxes", "the ropes", "two ladders"),
    ("by the river.", "in the yard.", "near the mill.", "at the market.", "behind the school."),
)


@dataclass(frozen=True)
class Haystack:
    text: str
    codes: dict[int, str]  # by depth

    def depths_recalled_in(self, answer: str) -> set[int]:
        """Six random digits cannot be guessed, so the answer's layout does not matter."""
        numbers = set(re.findall(r"\d+", answer))
        return {depth for depth, code in self.codes.items() if code in numbers}


def build(characters: int) -> Haystack:
    """New from its first line on every call, so that no prefix cache holds any of it."""
    chance = random.Random()
    vaults = chance.sample(_VAULTS, len(DEPTHS))
    codes = [str(code) for code in chance.sample(range(100_000, 1_000_000), len(DEPTHS))]
    facts = [f"The code of the {v} vault is {code}." for v, code in zip(vaults, codes, strict=True)]
    opening = f"Archive {chance.getrandbits(48):x}. These records hold the codes of some vaults.\n"
    question = (
        f"\nWhat are the codes of these vaults: {', '.join(sorted(vaults))}? "
        "Answer with one line for each, giving its name and its code, and nothing else."
    )

    records: list[str] = []
    room = characters - len("\n".join([opening, *facts, question]))
    while room > 0:
        records.append(" ".join(chance.choice(words) for words in _SENTENCE))
        room -= len(records[-1]) + 1
    count = len(records)
    for depth, fact in reversed(list(zip(DEPTHS, facts, strict=True))):
        records.insert(count * depth // 100, fact)
    return Haystack("\n".join([opening, *records, question]), dict(zip(DEPTHS, codes, strict=True)))
