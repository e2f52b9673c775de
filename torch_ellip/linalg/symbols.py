"""A stand-in for a tensor, which records torch code as a kernel's graph, with its derivatives.

A ``Symbol`` is one element of the batch: a number, a vector or a matrix. It has the methods that
this package's fused formulas use. Two rules hold for those formulas:

- An in-place method returns a new symbol, so its result must be used.
- ``flags.any()`` is False, and declines the matrices for which it would be true.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..kernels import records as forms
from ..kernels.graph import UPPER, Graph, Parts, Untraceable, View

Pull = Callable[["Symbol"], "Symbol"]


class Trace:
    def __init__(self, precision: torch.dtype) -> None:
        self.graph, self.precision = Graph(), precision
        self.guards: list[Symbol] = []
        # The symbols that require gradients, oldest first.
        self.tape: list[Symbol] = []
        self.records = True


class Symbol:
    # Branches on values are for tensors.
    is_cpu = is_meta = False
    device = torch.device("cpu")

    def __init__(
        self,
        trace: Trace,
        parts: Iterable[View],
        ndim: int,
        *sources: tuple["Symbol", Pull],
        is_flag: bool = False,
    ) -> None:
        """Each source comes with the map from this symbol's cotangent to its own."""
        self.trace, self.parts, self.ndim, self.is_flag = trace, tuple(parts), ndim, is_flag
        self.sources = [x for x in sources if x[0].requires_grad] if trace.records else []
        self.is_hermitian = False
        self.requires_grad: bool = bool(self.sources)
        if self.sources:
            trace.tape.append(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.parts[0].rows, self.parts[0].columns)[2 - self.ndim :]

    @property
    def dtype(self) -> torch.dtype:
        own = self.trace.precision
        return torch.bool if self.is_flag else own.to_complex() if self.is_complex() else own

    def is_complex(self) -> bool:
        return len(self.parts) == 2

    def _like(self, parts: Iterable[View], *sources: tuple["Symbol", Pull]) -> "Symbol":
        return Symbol(self.trace, parts, self.ndim, *sources)

    def _lift(self, value: Any) -> "Symbol":
        if isinstance(value, Symbol):
            return value
        if not isinstance(value, int | float):
            raise Untraceable
        return Symbol(self.trace, [self.trace.graph.constant(float(value))], 0)

    def _apply(self, form: int, *operands: View) -> View:
        return self.trace.graph.entrywise(form, *operands)

    def _negated(self, part: View) -> View:
        return self._apply(forms.TIMES, part, self.trace.graph.constant(-1.0))._replace(
            shape=part.shape
        )

    def _both_parts(self, wanted: bool) -> Parts:
        zero = self.trace.graph.constant(0.0).expanded(self.parts[0].rows, self.parts[0].columns)
        return (*self.parts, zero)[: 1 + wanted]

    def _with(self, other: "Symbol", parts: Iterable[View], mine: Pull, its: Pull) -> "Symbol":
        return Symbol(self.trace, parts, max(self.ndim, other.ndim), (self, mine), (other, its))

    def _partwise(self, form: int, other: Any, mine: float, its: float) -> "Symbol":
        other = self._lift(other)
        both = self.is_complex() or other.is_complex()
        pairs = zip(self._both_parts(both), other._both_parts(both))
        parts = [self._apply(form, *pair) for pair in pairs]
        return self._with(other, parts, lambda g: g * mine, lambda g: g * its)

    def __add__(self, other: Any) -> "Symbol":
        return self._partwise(forms.PLUS, other, 1, 1)

    def __sub__(self, other: Any) -> "Symbol":
        return self._partwise(forms.MINUS, other, 1, -1)

    def hermitian(self) -> "Symbol":
        if self.is_hermitian:
            return self
        if self.shape[-1] != self.shape[-2]:
            raise Untraceable
        parts = zip((forms.MEAN_OF, forms.HALF_GAP), self.parts)
        halves = [self._apply(form, x, x.transposed()) for form, x in parts]
        result = self._like(halves, (self, Symbol.hermitian))
        result.is_hermitian = True
        return result

    def __mul__(self, other: Any) -> "Symbol":
        if isinstance(other, int | float) and other == 1:
            return self
        other = self._lift(other)
        if self.is_complex() and other.is_complex():
            (a, b), (c, d) = self.parts, other.parts
            bd, bc = self._apply(forms.TIMES, b, d), self._apply(forms.TIMES, b, c)
            real = self._apply(forms.MINUS, self._apply(forms.TIMES, a, c), bd)
            parts = [real, self._apply(forms.MULTIPLY_ADD, a, d, bc)]
        else:
            parts = [self._apply(forms.TIMES, a, b) for a in self.parts for b in other.parts]
        return self._with(other, parts, lambda g: g * other.conj(), lambda g: g * self.conj())

    def __truediv__(self, other: Any) -> "Symbol":
        other = self._lift(other)
        (divisor,) = other.parts
        parts = [self._apply(forms.OVER, x, divisor) for x in self.parts]
        result: Symbol = self._with(
            other, parts, lambda g: g / other, lambda g: -g * result.conj() / other
        )
        return result

    def __pow__(self, exponent: Any) -> "Symbol":
        if not isinstance(exponent, Symbol):
            if exponent in (0, 1, 2):
                return (self.new_ones(self.shape), self, self * self)[int(exponent)]
            if abs(exponent) == 0.5:
                return self.sqrt() if exponent > 0 else self.rsqrt()
        parts = [self._apply(forms.RAISED, *self.parts, *self._lift(exponent).parts)]
        assert not self.requires_grad or not self.trace.records, "Only a Spectrum takes powers."
        return self._like(parts)

    def __neg__(self) -> "Symbol":
        return self * -1

    def __rsub__(self, other: Any) -> "Symbol":
        return self._lift(other) - self

    def __rtruediv__(self, other: Any) -> "Symbol":
        return self._lift(other) / self

    def add(self, other: Any, alpha: float = 1) -> "Symbol":
        return self + other if alpha == 1 else self.addcmul(other, self._lift(alpha))

    def addcmul(self, first: "Symbol", second: "Symbol") -> "Symbol":
        if second.is_complex() or self.is_complex() != first.is_complex():
            return self + first * second
        pairs = zip(first.parts, self.parts)
        parts = [self._apply(forms.MULTIPLY_ADD, x, *second.parts, y) for x, y in pairs]
        sources = (
            (self, lambda g: g),
            (first, lambda g: g * second),
            (second, lambda g: g * first.conj()),
        )
        return Symbol(self.trace, parts, max(self.ndim, first.ndim, second.ndim), *sources)

    __radd__, __rmul__ = __add__, __mul__
    sub, mul, div, pow, neg = __sub__, __mul__, __truediv__, __pow__, __neg__

    def _function(self, form: int, slope: Callable[["Symbol"], Any]) -> "Symbol":
        """``slope`` takes the result."""
        (part,) = self.parts
        result: Symbol = self._like([self._apply(form, part)], (self, lambda g: g * slope(result)))
        return result

    def sqrt(self) -> "Symbol":
        return self._function(forms.ROOT, lambda y: 0.5 / y)

    def log(self) -> "Symbol":
        return self._function(forms.LOG, lambda y: 1 / self)

    def exp(self) -> "Symbol":
        return self._function(forms.EXP, lambda y: y)

    def expm1(self) -> "Symbol":
        return self._function(forms.EXPM1, lambda y: y + 1)

    def abs(self) -> "Symbol":
        return self._function(forms.ABSOLUTE, lambda y: self.sign())

    def rsqrt(self) -> "Symbol":
        return 1 / self.sqrt()

    def square(self) -> "Symbol":
        return self * self

    def sign(self) -> "Symbol":
        return (self > 0) - (self < 0)

    def _extreme(self, form: int, other: Any, wins: Callable[[Any, Any], "Symbol"]) -> "Symbol":
        other = self._lift(other)
        parts = [self._apply(form, *self.parts, *other.parts)]
        mine, its = (
            (lambda g: g.where(wins(self, other), 0)),
            lambda g: g.masked_fill(wins(self, other), 0),
        )
        return self._with(other, parts, mine, its)

    def maximum(self, other: Any) -> "Symbol":
        return self._extreme(forms.MAXIMUM, other, Symbol.__ge__)

    def minimum(self, other: Any) -> "Symbol":
        return self._extreme(forms.MINIMUM, other, Symbol.__le__)

    clamp_min, clamp_max = maximum, minimum

    def clamp(self, low: Any, high: Any) -> "Symbol":
        return self.maximum(low).minimum(high)

    def _flag(self, form: int, other: Any) -> "Symbol":
        other = self._lift(other)
        (a,), (b,) = self.parts, other.parts
        return Symbol(
            self.trace, [self._apply(form, a, b)], max(self.ndim, other.ndim), is_flag=True
        )

    def __lt__(self, other: Any) -> "Symbol":
        return self._flag(forms.BELOW, other)

    def __le__(self, other: Any) -> "Symbol":
        return self._flag(forms.NOT_ABOVE, other)

    def __gt__(self, other: Any) -> "Symbol":
        return self._lift(other) < self

    def __ge__(self, other: Any) -> "Symbol":
        return self._lift(other) <= self

    def __eq__(self, other: Any) -> "Symbol":  # type: ignore[override]
        return (self <= other) & (self >= other)

    def __and__(self, other: Any) -> "Symbol":
        return self._flag(forms.TIMES, other)

    def __or__(self, other: Any) -> "Symbol":
        return self._flag(forms.MAXIMUM, other)

    def __invert__(self) -> "Symbol":
        return self <= 0

    def isnan(self) -> "Symbol":
        return ~(self <= self)

    def isfinite(self) -> "Symbol":
        return functools.reduce(
            Symbol.__and__, (self._like([x]).abs() < math.inf for x in self.parts)
        )

    def where(self, flags: "Symbol", other: Any) -> "Symbol":
        other = self._lift(other)
        both = self.is_complex() or other.is_complex()
        pairs = zip(self._both_parts(both), other._both_parts(both))
        parts = [self._apply(forms.SELECT, *flags.parts, *pair) for pair in pairs]
        sources = (self, lambda g: g.where(flags, 0)), (other, lambda g: g.masked_fill(flags, 0))
        ndim = max(self.ndim, other.ndim, flags.ndim)
        return Symbol(self.trace, parts, ndim, *sources, is_flag=self.is_flag and other.is_flag)

    def masked_fill(self, flags: "Symbol", value: Any) -> "Symbol":
        return self._lift(value).where(flags, self)

    def nan_to_num(
        self, nan: float, posinf: float | None = None, neginf: float | None = None
    ) -> "Symbol":
        largest = torch.finfo(self.dtype).max
        result = self.masked_fill(self > largest, largest if posinf is None else posinf)
        result = result.masked_fill(self < -largest, -largest if neginf is None else neginf)
        return result.where(self <= self, nan)

    def any(self) -> bool:
        self.trace.guards.append(self.amax(tuple(range(-self.ndim, 0))))
        return False

    def _reduced(self, form: int, dim: int | tuple[int, ...], keepdim: bool) -> "Symbol":
        dims, graph, parts = (dim,) if isinstance(dim, int) else dim, self.trace.graph, self.parts
        assert all(-self.ndim <= x < 0 for x in dims)
        if -1 in dims:
            parts = tuple(graph.reduce(form, x) for x in parts)
        if -2 in dims:
            parts = tuple(graph.reduce(form, x.transposed()).transposed() for x in parts)

        def pull(g: Symbol) -> Symbol:
            assert form == forms.PLUS, "Detach an extreme."
            return g

        result = self._like(parts, (self, pull))
        return result if keepdim else result._reshaped(self.ndim - len(dims), dims == (-1,))

    def sum(self, dim: int | tuple[int, ...], keepdim: bool = False) -> "Symbol":
        return self._reduced(forms.PLUS, dim, keepdim)

    def linalg_vecdot(self, other: "Symbol") -> "Symbol":
        return (self.conj() * other).sum(-1)

    def mean(self, dim: int, keepdim: bool = False) -> "Symbol":
        return self.sum(dim, keepdim) / self.shape[dim]

    def amax(self, dim: int | tuple[int, ...], keepdim: bool = False) -> "Symbol":
        return self._reduced(forms.MAXIMUM, dim, keepdim)

    def amin(self, dim: int | tuple[int, ...], keepdim: bool = False) -> "Symbol":
        return self._reduced(forms.MINIMUM, dim, keepdim)

    def aminmax(self, *, dim: int) -> tuple["Symbol", "Symbol"]:
        return self.amin(dim), self.amax(dim)

    def _reshaped(self, ndim: int, turned: bool) -> "Symbol":
        parts = (x.transposed() if turned else x for x in self.parts)
        source = self, lambda g: g._reshaped(self.ndim, turned)
        return Symbol(self.trace, parts, ndim, source, is_flag=self.is_flag)

    def unsqueeze(self, dim: int) -> "Symbol":
        assert self.ndim < 2 and -self.ndim - 1 <= dim < 0
        return self._reshaped(self.ndim + 1, dim == -1)

    def squeeze(self, dim: int) -> "Symbol":
        assert self.shape[dim] == 1
        return self._reshaped(self.ndim - 1, dim == -1)

    def __getitem__(self, index: Any) -> "Symbol":
        assert index[0] is ... and set(index[1:]) == {None}
        return functools.reduce(Symbol.unsqueeze, [-1] * len(index[1:]), self)

    @property
    def mT(self) -> "Symbol":
        return self._reshaped(2, True)

    @property
    def mH(self) -> "Symbol":
        return self.conj().mT

    def conj(self) -> "Symbol":
        if not self.is_complex():
            return self
        return self._like([self.parts[0], self._negated(self.parts[1])], (self, Symbol.conj))

    @property
    def real(self) -> "Symbol":
        return self._like(self.parts[:1], (self, lambda g: g)) if self.is_complex() else self

    @property
    def imag(self) -> "Symbol":
        return self._like(self.parts[1:], (self, lambda g: g._like(g._both_parts(True)[::-1])))

    def detach(self) -> "Symbol":
        return self.pulled_to(None, None)

    def to(self, dtype: torch.dtype | None) -> "Symbol":
        if dtype is not None and dtype.to_real() != self.trace.precision:
            raise Untraceable
        wanted = self.is_complex() if dtype is None else dtype.is_complex
        return self._like(self._both_parts(wanted), (self, lambda g: g))

    def double(self) -> "Symbol":
        return self.to(torch.float64)

    def contiguous(self) -> "Symbol":
        return self

    def new_full(self, shape: tuple[int, ...], value: float) -> "Symbol":
        part = self.trace.graph.constant(float(value)).expanded(*(1, 1, *shape)[-2:])
        return Symbol(self.trace, [part], len(shape))

    def new_ones(self, shape: tuple[int, ...]) -> "Symbol":
        return self.new_full(shape, 1)

    def banded(self, below: float, on: float, above: float) -> "Symbol":
        """A real square matrix, as wide as this symbol, of these three numbers."""
        return Symbol(self.trace, [self.trace.graph.banded(self.shape[-1], below, on, above)], 2)

    def diagonal(self, offset: int, dim1: int, dim2: int) -> "Symbol":
        return Symbol(self.trace, (x.diagonal() for x in self.parts), 1, (self, Symbol.diag_embed))

    def diag_embed(self) -> "Symbol":
        return self.unsqueeze(-2).where(self.banded(0, 1, 0), 0)

    def __matmul__(self, other: "Symbol") -> "Symbol":
        if len(self.parts) != len(other.parts):
            raise Untraceable
        product = self.trace.graph.product
        if self.is_complex():
            (a, b), (c, d) = self.parts, other.parts
            parts = [product(a, c, -1, b, d), product(a, d, 1, b, c)]
        else:
            parts = [product(self.parts[0], other.parts[0])]
        return self._with(other, parts, lambda g: g @ other.mH, lambda g: self.mH @ g)

    def known_hermitian(self) -> "Symbol":
        parts = map(self.trace.graph.mirrored, self.parts, (1, -1))
        result = self._like(parts, (self, lambda g: g))
        result.is_hermitian = True
        return result

    def known_upper(self) -> "Symbol":
        return self._like((x._replace(shape=UPPER) for x in self.parts), (self, lambda g: g))

    def invert_lower(self) -> "Symbol":
        def pull(g: Symbol) -> Symbol:
            return (result.mH @ g @ result.mH) * self.banded(-1, -1, 0)

        result: Symbol = self._like(self.trace.graph.triangular("invert", self.parts), (self, pull))
        return result

    def cholesky(self) -> "Symbol":
        def pull(g: Symbol) -> Symbol:
            inverse, half = result.invert_lower(), (result.mH @ g) * self.banded(1, 0.5, 0)
            return (inverse.mH @ half.hermitian() @ inverse).known_hermitian()

        result: Symbol = self._like(
            self.trace.graph.triangular("factorize", self.parts), (self, pull)
        )
        return result

    def eigh(self, vectors: bool) -> tuple["Symbol", ...]:
        """With no derivative."""
        values, basis = self.trace.graph.decompose(self.parts, vectors)
        return (Symbol(self.trace, [values], 1), self._like(basis))[: 1 + vectors]

    def pulled_to(self, source: Any, pull: Any) -> "Symbol":
        """These values, with a derivative of their own, or with none."""
        result = self._like(self.parts, *[(source, pull)] * (source is not None))
        result.is_hermitian = self.is_hermitian
        return result

    def take(self, entries: list[int], shape: tuple[int, ...]) -> "Symbol":
        """Some entries, counted by rows, each at most once. −1 takes a zero."""
        back = {entry: k for k, entry in enumerate(entries)}
        reverse = [back.get(k, -1) for k in range(math.prod(self.shape))]
        parts = (self.trace.graph.gather(x, entries, (1, *shape)[-2]) for x in self.parts)
        return Symbol(self.trace, parts, len(shape), (self, lambda g: g.take(reverse, self.shape)))

    def fitted_to(self, like: "Symbol") -> "Symbol":
        """A cotangent in the shape and field of what it belongs to."""
        if self.shape == like.shape and self.is_complex() == like.is_complex():
            return self
        own, (rows, columns) = (
            self._like(self.parts[: len(like.parts)])._reshaped(2, False),
            like.parts[0][1:3],
        )
        own = own.sum(tuple(k for k, size in ((-2, rows), (-1, columns)) if size == 1), True)
        parts = own._both_parts(like.is_complex())
        return like._like(
            x if x[1:3] == (rows, columns) else x.expanded(rows, columns) for x in parts
        )

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_") and not name.startswith("_"):
            return getattr(self, name[:-1])
        raise AttributeError(f"Symbol has no {name}.")

    def __bool__(self) -> bool:
        raise TypeError("A fused formula can branch only on flags.any().")

    def __hash__(self) -> int:
        return id(self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any, options: Any = None
    ) -> Any:
        lift = next(x for x in arguments if isinstance(x, Symbol))._lift
        first, *others = arguments
        if function is torch.where:
            return lift(others[0]).where(first, others[1])
        if function is torch.broadcast_tensors:
            assert all(x.shape == first.shape for x in others)
            return arguments
        if function in (torch.ones_like, torch.zeros_like):
            return first.new_full(first.shape, function is torch.ones_like)
        options = {key: value for key, value in (options or {}).items() if value is not None}
        return getattr(lift(first), function.__name__)(*others, **options)
