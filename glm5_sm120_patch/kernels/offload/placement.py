"""Decides which experts a step brings to the card, and which of them stay there."""

import triton
import triton.language as tl

from glm5_sm120_patch.kernels.common import compiling
from glm5_sm120_patch.kernels.quantised.routing import is_expert

# Of the rates from 0.8 to 0.985, this moved about the fewest bytes on GLM-5.2's recorded routes.
_DECAY = tl.constexpr(0.96)
_ROUTES_AT_ONCE = tl.constexpr(128)
_NEVER = tl.constexpr(float("inf"))


@triton.jit
def _ids_from(ids, first, routes):
    route = first + tl.arange(0, _ROUTES_AT_ONCE)
    return route, tl.load(ids + route, route < routes, -1)


@triton.jit
def _list_moves(moves, place, score, is_missing, can_leave, held):
    """List a move for each missing expert, the busiest first, and return the new places.

    A move is a slot in host memory, and the card's slot to swap it with, or -1 to stage it.
    """
    expert, count = tl.arange(0, place.shape[0]), tl.sum(is_missing.to(tl.int32))
    coming, leaving = tl.where(is_missing, score, -1.0), tl.where(can_leave, score, _NEVER)
    tl.store(moves, count)
    for move in range(count):
        busiest, newcomer = tl.max(coming, 0, return_indices=True)
        idlest, victim = tl.min(leaving, 0, return_indices=True)
        is_newcomer, is_victim = expert == newcomer, expert == victim
        far, near = tl.sum(tl.where(is_newcomer, place, 0)), tl.sum(tl.where(is_victim, place, 0))
        stays = busiest > idlest
        tl.store(moves + 1 + 2 * move, far - held)
        tl.store(moves + 2 + 2 * move, tl.where(stays, near, -1))
        swapped = tl.where(is_newcomer, near, tl.where(is_victim, far, place))
        place = tl.where(stays, swapped, place)
        coming, leaving = tl.where(is_newcomer, -1.0, coming), tl.where(is_victim, _NEVER, leaving)
    return place


@compiling.retried
@triton.jit(do_not_specialize=["routes", "experts", "held"], do_not_specialize_on_alignment=["ids"])
def place_kernel(
    ids, found, places, scores, moves, counts, routes, experts, held, share, EXPERTS: tl.constexpr
):
    """Write each route's place to `found`, as it will be after the moves.

    A route adds `share` to its expert's score. With a share of 0, nothing moves. No expert that
    this step needs leaves the card.
    """
    expert, wanted = tl.arange(0, EXPERTS), tl.zeros((EXPERTS,), tl.int32)
    for first in range(0, routes, _ROUTES_AT_ONCE):
        _, chosen = _ids_from(ids, first, routes)
        is_live = is_expert(chosen, experts)
        wanted += tl.histogram(tl.where(is_live, chosen, 0), EXPERTS, is_live)
    is_real = expert < experts
    place = tl.load(places + expert, is_real, held)
    tl.store(counts, tl.load(counts) + tl.sum(wanted))
    tl.store(counts + 1, tl.load(counts + 1) + tl.sum(tl.where(place < held, wanted, 0)))
    if share > 0:
        score = tl.load(scores + expert, is_real, 0.0) * _DECAY + wanted * share
        is_missing, can_leave = (wanted > 0) & (place >= held), (wanted == 0) & (place < held)
        place = _list_moves(moves, place, score, is_missing, can_leave, held)
        tl.store(scores + expert, score, is_real)
        tl.store(places + expert, place, is_real)
    for first in range(0, routes, _ROUTES_AT_ONCE):
        route, chosen = _ids_from(ids, first, routes)
        is_live = is_expert(chosen, experts)
        where = tl.gather(place, tl.where(is_live, chosen, 0), 0)
        tl.store(found + route, tl.where(is_live, where, -1), route < routes)
