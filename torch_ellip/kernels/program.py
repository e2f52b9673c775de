"""Order a graph's steps, place their memory, and run them on a batch.

A program takes a register's worth of matrices through all its steps while they stay in the cache.
"""

import ctypes
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .costs import Cost, cost_of
from .graph import Node, Operation, Parts, Room, View
from .launch import TASK, Team, piece
from .records import LANE_BYTES, TILE, WIDTH, Run, Step

# In microseconds: what repays a thread, a task, and a call, between which Python hears Ctrl-C.
_WORTH_A_THREAD, _TASK, _CALL = 12.0, 10.0, 50_000.0
_KEPT_BYTES = 2**24
# Tiles and runs of numbers reach past their matrices, and what they write there goes to lane 0.
_MARGIN = TILE


class Program(NamedTuple):
    single: bool
    steps: Any
    # What the steps point to.
    tables: list[np.ndarray]
    shared_steps: int
    arena_bytes: int
    declines: bool
    cost: Cost


class _Memory:
    """Hands out lanes, the last freed first, since those are still in the cache."""

    def __init__(self) -> None:
        self.end, self.widest = _MARGIN, 0
        self.free: dict[int, list[int]] = defaultdict(list)

    def take(self, room: Room) -> int:
        self.widest = max(self.widest, room.stride)
        if self.free[room.lanes]:
            return self.free[room.lanes].pop()
        self.end += room.lanes
        return self.end - room.lanes

    def give(self, room: Room, first: int) -> None:
        self.free[room.lanes].append(first)


def _lanes_of(parts: Parts, places: dict[Node, int]) -> np.ndarray:
    """The lane of each number, in the order of a contiguous array, padded to whole registers."""
    i, j = np.ogrid[: parts[0].rows, : parts[0].columns]
    lanes = np.stack([places[x.node] + x.first + i * x.down + j * x.across for x in parts], -1)
    return np.concatenate([lanes.ravel(), np.zeros(2 * WIDTH, int)]).astype(np.int64)


def _schedule(stores: list[Node], given: dict[Node, int]) -> list[tuple[Node, Operation]]:
    """What the stores need. Each load comes just before its first use, and each store at once."""
    needed: dict[Node, Operation] = {}
    waiting = list(stores)
    while waiting:
        if (node := waiting.pop()) not in needed:
            own = node.operation
            if node in given:
                own = own._replace(piece="load", operands=(), spare=None, option=given[node])
            needed[node] = own
            waiting += (x.node for x in own.operands)
    ordered: dict[Node, Operation] = {}
    for node in sorted(needed, key=lambda x: (not x.shared, x.order)):
        if node.shared or needed[node].piece != "load":
            ordered |= {x.node: needed[x.node] for x in needed[node].operands} | {
                node: needed[node]
            }
    return list(ordered.items())


def _overwritable(node: Node, own: Operation, ending: list[Node]) -> Node | None:
    """An operand that ends here, and is read only where the result is written."""
    layout = node.whole().expanded(own.rows, own.columns)[1:]
    for old in ending if own.piece in ("arithmetic", "transcendental") else ():
        if old.operation.room == own.room and all(
            x[1:] == layout for x in own.operands if x.node is old
        ):
            return old
    return None


def make_program(
    single: bool, loads: dict[Node, int], stores: dict[int, Parts], declined: View | None = None
) -> Program:
    """Arrays go by their numbers. Any node may be loaded in place of being computed.

    The array after the last store's gets the ``declined`` flags.
    """
    outputs = [(array, parts, 0) for array, parts in stores.items()]
    outputs += [] if declined is None else [(max(stores) + 1, (declined,), 1)]
    sinks = []
    for array, parts, form in outputs:
        columns, order = parts[0].columns * len(parts), max(x.node.order for x in parts) + 0.5
        own = Operation("store", parts, parts[0].rows, columns, Room(0, 0), 0, form, array)
        sinks.append(Node(own, order, False))
    order_of_steps = _schedule(sinks, loads)
    last_use = {x.node: node for node, own in order_of_steps for x in own.operands}
    memory, places, tables = _Memory(), dict[Node, int](), []
    steps = (Step * len(order_of_steps))()
    for step, (node, own) in zip(steps, order_of_steps):
        used = dict.fromkeys(x.node for x in own.operands)
        ending = [x for x in used if last_use[x] is node and x.shared == node.shared]
        reused = _overwritable(node, own, ending)
        places[node] = memory.take(own.room) if reused is None else places[reused]
        step.piece, step.out = piece(own.piece, single).address, (places[node], own.room.stride, 1)
        step.rows, step.columns, step.depth = own.rows, own.columns, own.depth
        step.form, step.option = own.form, own.option
        for field, x in zip("abcd", own.operands):
            setattr(step, field, (places[x.node] + x.first, x.down, x.across))
        if own.spare is not None:
            step.spare = memory.take(own.spare), own.spare.stride, 1
            memory.give(own.spare, step.spare[0])
        if own.piece in ("load", "store"):
            step.depth = own.rows * own.columns
            tables.append(_lanes_of(own.operands or (node.whole(),), places))
        elif own.piece == "gather":
            picks, (source, zero) = (
                np.array(own.numbers, np.int64),
                (places[x.node] for x in own.operands),
            )
            tables.append(np.where(picks < 0, zero, source + picks))
        else:
            tables.append(np.array(own.numbers, np.float64))
        step.table = tables[-1].ctypes.data
        for old in ending:
            if old is not reused:
                memory.give(old.operation.room, places[old])
    arena_bytes = (memory.end + _MARGIN * memory.widest) * LANE_BYTES
    cost = cost_of([own for _, own in order_of_steps], single, arena_bytes)
    shared = sum(node.shared for node, _ in order_of_steps)
    return Program(single, steps, tables, shared, arena_bytes, declined is not None, cost)


class _Arenas(threading.local):
    """Each Python thread keeps the memory of its last launch, if that is not large."""

    memory, address = np.empty(0, np.uint8), 0

    def of_size(self, size: int) -> tuple[np.ndarray, int]:
        if size + LANE_BYTES <= len(self.memory):
            return self.memory, self.address
        memory = np.zeros(size + LANE_BYTES, np.uint8)
        address = memory.ctypes.data + -memory.ctypes.data % LANE_BYTES
        if size <= _KEPT_BYTES:
            self.memory, self.address = memory, address
        return memory, address


_arenas = _Arenas()


@functools.cache
def _driver(single: bool) -> Callable[[int], object]:
    return TASK(piece("drive_singles" if single else "drive_doubles").address)


class Launch:
    """A program on a batch of ``outer`` × ``inner`` matrices, each contiguous.

    ``strides`` holds each array's bytes along those two axes.
    """

    def __init__(
        self, program: Program, outer: int, inner: int, strides: Sequence[Sequence[int]], team: Team
    ) -> None:
        self.program, self.team, self.driver = program, team, _driver(program.single)
        self.strides = np.array(strides, np.int64)
        to_a_row, time = -(-inner // (WIDTH << program.single)), program.cost.block
        self.blocks = outer * to_a_row
        self.slots = max(1, min(team.size, self.blocks, int(self.blocks * time / _WORTH_A_THREAD)))
        self.stride = max(1, int(_CALL / time)) * self.slots
        self.count = outer * inner
        number = ctypes.c_float if program.single else ctypes.c_double
        self.flags = number * (self.count * program.declines)
        first, size = ctypes.addressof(program.steps), ctypes.sizeof(Step)
        self.template = Run(
            stop=min(self.blocks, self.stride),
            grain=max(1, min(int(_TASK / time), self.blocks // self.slots)),
            slots=self.slots,
            arena_bytes=program.arena_bytes,
            steps=first,
            repeated=first + size * program.shared_steps,
            end=first + size * len(program.steps),
            inner=inner,
            blocks_to_a_row=to_a_row,
            strides=self.strides.ctypes.data,
        )

    def beats_torch(self) -> bool:
        cost = self.program.cost
        in_torch = cost.torch_calls + self.count * cost.torch_matrix / self.slots
        return -(-self.blocks // self.slots) * cost.block < in_torch

    def __call__(self, addresses: list[int]) -> np.ndarray | None:
        """Returns the flags of the declined matrices, if there are any."""
        run, flags = Run.from_buffer_copy(self.template), self.flags()
        addresses.append(ctypes.addressof(flags))
        run.addresses[: len(addresses)] = addresses
        _held, run.arenas = _arenas.of_size(self.slots * self.program.arena_bytes)
        while True:
            if self.slots > 1:
                self.team.run(self.driver, ctypes.addressof(run))
            else:
                self.driver(ctypes.addressof(run))
            if run.stop == self.blocks:
                return np.ctypeslib.as_array(flags) > 0 if run.declined else None
            run.start, run.stop = run.stop, min(self.blocks, run.stop + self.stride)
            run.next_task = run.next_slot = 0
