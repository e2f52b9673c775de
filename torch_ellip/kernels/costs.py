"""Rough times of a program and of the same steps in torch, to choose between the two.

Lanes win on many small matrices. LAPACK and BLAS win on a few large ones, which leave lanes empty,
and on any that push a register's worth out of the cache. The times were fitted with AVX-512.
Narrower registers slow the lanes more than they slow torch.
"""

from typing import NamedTuple

from .graph import Operation
from .records import LANE_BYTES
from .registers import registers

_SECOND_LEVEL = 2**20


class Cost(NamedTuple):
    """In microseconds."""

    block: float
    torch_calls: float
    torch_matrix: float


def _times(own: Operation) -> tuple[float, float]:
    """For a block in lanes, and for one real matrix of singles in torch."""
    kind, _, field = own.piece.partition("_")
    entries, p, work = own.rows * own.columns, own.depth, 3 if field == "complex" else 1
    if kind == "decompose":
        share = work * (1.0 if own.form else 0.4)
        return share * p * p * (p + 25) / 1200, share * p * (0.04 * p + 0.25)
    if kind in ("factorize", "invert"):
        return work * p * p * (p + 40) / 25_000, work * (0.3 + p * p / 300)
    if kind == "product":
        products = entries * p * len(own.operands) / 2
        return products / 7000 * LANE_BYTES / registers().bytes, 0.03 + products / 50_000
    if kind in ("load", "store"):
        return entries / 500, 0.0
    if kind == "reduce":
        # torch pays for each row, however short.
        return entries * p / 1800, entries / 200
    if kind == "transcendental":
        return entries / 100, entries / 1000
    return entries / 1800, entries / 4000


def cost_of(operations: list[Operation], single: bool, arena_bytes: int) -> Cost:
    lanes, torch = map(sum, zip(*map(_times, operations)))
    crowding = 1 + min(arena_bytes / (6 * _SECOND_LEVEL), 1.0)
    calls = sum(own.piece != "constant" for own in operations)
    return Cost(crowding * lanes + 0.01 * calls, 2.5 * calls, torch * (1.0 if single else 1.4))
