"""A formula on one matrix, as a graph of the steps in ``compiled.steps``.

Every value is a ``View`` of real numbers. A complex matrix is a pair of them.
"""

from typing import Any, NamedTuple

from .records import (
    ADD,
    LOG,
    LOWER_LEFT,
    LOWER_OUT,
    LOWER_RIGHT,
    SUBTRACT,
    TILE,
    UPPER_LEFT,
    UPPER_RIGHT,
)

DENSE, LOWER, UPPER = 0, 1, -1


class Untraceable(Exception):
    """No kernel can do this, or it is an error, such as shapes that do not match."""


class Room(NamedTuple):
    """The lanes that a result takes, and those from one of its rows to the next."""

    lanes: int
    stride: int


def room(rows: int, columns: int, c: int = 1) -> Room:
    """Whole tiles. An odd stride keeps a column from falling into one set of the cache."""
    stride = c * (columns + -columns % TILE | 1)
    return Room((rows + -rows % TILE if rows > 1 else 1) * stride, stride)


class Operation(NamedTuple):
    """The fields of a ``Step``, before any memory is placed."""

    piece: str
    operands: tuple["View", ...]
    rows: int
    columns: int
    room: Room
    depth: int = 0
    form: int = 0
    option: int = 0
    # A constant's numbers, or the lanes of its operand that a gather picks; −1 picks a zero.
    numbers: tuple[Any, ...] = ()
    spare: Room | None = None


class Node:
    """An operation's result. It is ``shared`` if the whole batch has the same."""

    def __init__(self, operation: Operation, order: float, shared: bool) -> None:
        self.operation, self.order, self.shared = operation, order, shared

    def whole(self) -> "View":
        own = self.operation
        return View(self, own.rows, own.columns, 0, own.room.stride, 1)


class View(NamedTuple):
    node: Node
    rows: int
    columns: int
    first: int
    down: int
    across: int
    # Which triangle holds all that is not zero.
    shape: int = DENSE

    def transposed(self) -> "View":
        return View(
            self.node, self.columns, self.rows, self.first, self.across, self.down, -self.shape
        )

    def expanded(self, rows: int, columns: int) -> "View":
        down, across = self.down * (self.rows > 1), self.across * (self.columns > 1)
        return View(self.node, rows, columns, self.first, down, across)

    def diagonal(self) -> "View":
        return View(
            self.node, 1, min(self.rows, self.columns), self.first, 0, self.down + self.across
        )

    def parts(self, c: int) -> "Parts":
        """Of interleaved real and imaginary parts."""
        real = self._replace(columns=self.columns // c, across=c * self.across)
        return tuple(real._replace(first=self.first + k * self.across) for k in range(c))


Parts = tuple[View, ...]
_FIELDS = {1: "real", 2: "complex"}


def _side(x: View) -> int:
    if x.rows != x.columns:
        raise Untraceable
    return x.rows


class Graph:
    """An operation that is asked for twice is made once."""

    def __init__(self) -> None:
        self._nodes: dict[Operation, Node] = {}

    def _add(self, operation: Operation, varies: bool = False) -> View:
        shared = not varies and all(x.node.shared for x in operation.operands)
        return self._nodes.setdefault(operation, Node(operation, len(self._nodes), shared)).whole()

    def decompositions(self) -> list[Node]:
        return [x for own, x in self._nodes.items() if own.piece.startswith("decompose")]

    def load(self, name: int, rows: int, columns: int, c: int, shared: bool) -> Parts:
        operation = Operation("load", (), rows, c * columns, room(rows, columns, c), option=name)
        return self._add(operation, not shared).parts(c)

    def constant(self, *numbers: float) -> View:
        count = len(numbers)
        return self._add(Operation("constant", (), 1, count, room(1, count), numbers=numbers))

    def banded(self, size: int, below: float, on: float, above: float) -> View:
        """The matrix with one number below its diagonal, one on it, and one above."""
        line = self.constant(*[below] * (size - 1), on, *[above] * (size - 1))
        return View(line.node, size, size, size - 1, -1, 1)

    def entrywise(self, form: int, *operands: View) -> View:
        rows, columns = max(x.rows for x in operands), max(x.columns for x in operands)
        if any(x.rows not in (1, rows) or x.columns not in (1, columns) for x in operands):
            raise Untraceable
        if rows > 1 == columns:
            return self.entrywise(form, *(x.transposed() for x in operands)).transposed()
        given = [x.expanded(rows, columns) for x in (*operands, *operands[-1:] * 2)[:3]]
        piece = "arithmetic" if form < LOG else "transcendental"
        return self._add(
            Operation(piece, tuple(given), rows, columns, room(rows, columns), 0, form)
        )

    def reduce(self, form: int, x: View) -> View:
        """Each row to one number, as a column."""
        operation = Operation("reduce", (x,), 1, x.rows, room(1, x.rows), x.columns, form)
        return x if x.columns == 1 else self._add(operation).transposed()

    def gather(self, x: View, entries: list[int], rows: int) -> View:
        """A matrix of x's entries, counted by rows; −1 stands for a zero."""
        places = (divmod(k, x.columns) for k in entries)
        lanes = tuple(x.first + i * x.down + j * x.across if i >= 0 else -1 for i, j in places)
        columns, operands = len(entries) // rows, (x, self.constant(0.0))
        return self._add(
            Operation("gather", operands, rows, columns, room(rows, columns), numbers=lanes)
        )

    def product(self, left: View, right: View, sign: int = 0, *others: View) -> View:
        """left·right, plus ``sign`` times the product of two ``others`` of the same shapes."""
        if left.columns != right.rows:
            raise Untraceable
        form = {LOWER: LOWER_LEFT, UPPER: UPPER_LEFT}.get(left.shape, 0)
        form |= {UPPER: LOWER_RIGHT, LOWER: UPPER_RIGHT}.get(right.shape, 0)
        form |= {1: ADD, -1: SUBTRACT}.get(sign, 0)
        operands = left, right.transposed(), *others[:1], *(x.transposed() for x in others[1:])
        rows, columns = left.rows, right.columns
        size = room(max(rows, 2), columns)
        result = self._add(Operation("product", operands, rows, columns, size, left.columns, form))
        return result._replace(shape=left.shape if left.shape == right.shape else DENSE)

    def mirrored(self, product: View, sign: int) -> View:
        """A product that is known to equal its transpose times ``sign``, at half the cost."""
        own = product.node.operation
        assert own.piece == "product"
        _side(product)
        operands = list(own.operands)
        for k in range(0, len(operands) if own.form & LOWER_RIGHT else 0, 2):
            # Against a triangular factor, only the lower half of the left one is read.
            left = operands[k].node
            if left.operation.piece == "product" and operands[k] == left.whole():
                operands[k] = self._add(
                    left.operation._replace(form=left.operation.form | LOWER_OUT)
                )
        return self._add(
            own._replace(operands=tuple(operands), form=own.form | LOWER_OUT, option=sign)
        )

    def triangular(self, name: str, x: Parts) -> Parts:
        """``name`` is "factorize" or "invert". Only the lower triangle is read."""
        p, c = _side(x[0]), len(x)
        size = room(max(p, 2), p, c)
        spare = size if (name, c) == ("invert", 2) else None
        operation = Operation(f"{name}_{_FIELDS[c]}", x, p, c * p, size, p, spare=spare)
        return self._add(operation)._replace(shape=LOWER).parts(c)

    def decompose(self, x: Parts, vectors: bool) -> tuple[View, Parts]:
        """Eigenvalues as a row and, if asked for, eigenvectors as columns."""
        p, c = _side(x[0]), len(x)
        lanes, stride = room(max(p, 2), p, c)
        size, spare = Room(lanes * vectors + stride, stride), Room(lanes + 6 * stride, stride)
        rows, name = 1 + p * vectors, f"decompose_{_FIELDS[c]}"
        whole = self._add(Operation(name, x, rows, c * p, size, p, vectors, spare=spare))
        basis = whole._replace(rows=p, first=stride).parts(c)
        return whole._replace(rows=1, columns=p), tuple(part.transposed() for part in basis)
