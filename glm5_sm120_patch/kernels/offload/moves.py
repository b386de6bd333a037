"""Carries out a step's moves, whose number only the device knows."""

import triton
import triton.language as tl

from glm5_sm120_patch.kernels.common import compiling

UNIT_BYTES = 16
"""Every run is whole units, since both sides of an expert's matrices are whole groups."""
RUNS = 4
"""The most planes that a type has."""
_WORDS, _RUNS = tl.constexpr(UNIT_BYTES // 4), tl.constexpr(RUNS)


@triton.jit
def _own(gate, up, down):
    which = tl.program_id(1)
    return tl.where(which == 0, gate, tl.where(which == 1, up, down)).to(tl.pointer_type(tl.int32))


@compiling.retried
@triton.jit
def move_kernel(
    card_gate, card_up, card_down,
    host_gate, host_up, host_down,
    staged_gate, staged_up, staged_down,
    runs, moves, BLOCK: tl.constexpr,
):  # fmt: skip
    """Swap experts with those on the card, or copy them to the same slot of the staged weights.

    `runs` is `[3, RUNS, 3]`: a plane's start on the card and on the host, and an expert's size in
    it, in units. One thread reads both sides of a word before it writes either.
    """
    card, host = _own(card_gate, card_up, card_down), _own(host_gate, host_up, host_down)
    staged = _own(staged_gate, staged_up, staged_down)
    for move in range(tl.load(moves)):
        slot, victim = tl.load(moves + 1 + 2 * move), tl.load(moves + 2 + 2 * move)
        for plane in range(_RUNS):
            run = runs + (tl.program_id(1) * _RUNS + plane) * 3
            size = tl.load(run + 2)
            near = (tl.load(run) + victim * size) * _WORDS
            far, words = (tl.load(run + 1) + slot * size) * _WORDS, size.to(tl.int32) * _WORDS
            for first in range(tl.program_id(0) * BLOCK, words, tl.num_programs(0) * BLOCK):
                at = first + tl.arange(0, BLOCK)
                is_word = at < words
                coming = tl.load(host + far + at, is_word)
                if victim >= 0:
                    leaving = tl.load(card + near + at, is_word)
                    tl.store(card + near + at, coming, is_word)
                    tl.store(host + far + at, leaving, is_word)
                else:
                    tl.store(staged + far + at, coming, is_word)
