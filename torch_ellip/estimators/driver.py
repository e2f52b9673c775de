"""Run an estimator over a batch, a chunk at a time, and report its failures."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import (
    Array,
    as_array,
    as_companion,
    as_weights,
    broadcast_shapes,
    device_of,
    double_dtype,
    require_memory,
    result_dtype,
    split_batch,
)
from ..errors import InputError
from ..families import Family
from ..solver.collective import Ranks
from ..solver.failures import Status, failure, sample_verdict, verdict
from ..solver.implicit import refuse_transforms
from ..solver.progress import progress_bar
from .arguments import as_bounded, as_guess, check_settings
from .collector import Collector
from .pipeline import Guess, Outputs, for_survivors
from .problem import Problem, Settings
from .samples import Samples
from .scratch import Scratch
from .shrinkage import with_chosen_shrinkage

# p×p arrays that one problem keeps while it is solved.
_WORK_MATRICES = 16


class Column(NamedTuple):
    """An argument with one value per problem, or one for all."""

    values: Any
    event_dims: int = 0


class Job:
    """One call of a fit. A subclass checks its own arguments, and estimates one chunk."""

    name: str
    kind: type[Samples]
    family: Family
    free_location = False
    # Where this call's batch begins within the user's array.
    first_index: Any = 0

    def __init__(self, settings: Settings) -> None:
        self.settings, self.ranks = settings, Ranks(settings.process_group)
        self.scratch = Scratch()

    def check_shape(self, shape: tuple[int, ...]) -> None:
        raise NotImplementedError

    def add_columns(self) -> None:
        """Convert the subclass's arguments, once ``data`` and ``device`` are known."""

    def event_shapes(self) -> dict[str, tuple[int, ...]]:
        """The outputs, beside those of every fit."""
        raise NotImplementedError

    def prepare(self, problem: Problem, rows: dict[str, Tensor]) -> Problem:
        return problem

    def estimate(self, problem: Problem, guess: Guess, rows: dict[str, Tensor]) -> Outputs:
        raise NotImplementedError

    def _convert(self, data: Any, sample_weight: Any, shrinkage: Any, init: Any) -> None:
        check_settings(self.settings)
        self.columns: dict[str, Column] = {}
        self.data = as_array(data, self.name)
        self.check_shape(tuple(self.data.shape))
        self.home = device_of(self.data)
        self.device = (
            self.home if self.settings.device is None else torch.device(self.settings.device)
        )
        self.dtype, self.p = result_dtype(self.data), self.data.shape[-1]
        self.c = 2 if self.dtype.is_complex else 1
        self.count = self.data.shape[-1 - self.kind.event_dims]
        self.columns["data"] = Column(self.data, 1 + self.kind.event_dims)
        remedy = f"Is p = {self.p:,} meant? The last axis of {self.name} holds the channels."
        require_memory(_WORK_MATRICES * 8 * self.c * self.p**2, self.device, "One fit", remedy)

        if sample_weight is not None:
            weights = as_weights(sample_weight, "sample_weight", self.count, self.home)
            self.columns["sample_weight"] = Column(weights, 1)
        self.choose_shrinkage = isinstance(shrinkage, str) and shrinkage == "auto"
        none = shrinkage is None or (isinstance(shrinkage, int | float) and shrinkage == 0)
        if not (none or self.choose_shrinkage):
            self.columns["shrinkage"] = Column(as_bounded(shrinkage, "shrinkage", 1, self.home))
        if init is not None:
            for key, value in as_guess(init, self.p, double_dtype(self.dtype), self.home).items():
                self.columns[key] = Column(value, 2)
        self.add_columns()
        for key, value in self.family.parameters().items():
            if value is not None:
                self.columns[key] = Column(as_companion(value, key, torch.float64, self.home))

        shapes = {key: tuple(x.shape[: x.ndim - dims]) for key, (x, dims) in self.columns.items()}
        self.batch = broadcast_shapes(**shapes)
        size = sum(map(math.prod, self.event_shapes().values())) * self.dtype.itemsize
        remedy = "Fit fewer problems in each call. " + remedy
        require_memory(self.batch.numel() * size, self.home, "The result", remedy)

    def _agree(self) -> None:
        """Every rank must take the same steps, so all must hold the same problem."""
        tracked = torch.is_grad_enabled() and (
            any(getattr(x, "requires_grad", False) for x, _ in self.columns.values())
            or self.family.closes_over_gradients(self.home)
        )
        options = self.settings._replace(progress=False, device=None, process_group=None)
        model = type(self.family).__name__, self.free_location, self.choose_shrinkage
        problem = (
            tuple(self.batch),
            self.p,
            self.dtype,
            sorted(self.columns),
            tracked,
            model,
            options,
        )
        everyone = self.ranks.gather((problem, self.count))
        if any(other != problem for other, _ in everyone):
            raise InputError(
                "Every rank must pass the same batch shape, p, dtype and arguments; only the "
                f"number of samples may differ. Got {[other for other, _ in everyone]}."
            )
        self.tracked = tracked
        self.counts = [count for _, count in everyone]

    def _chunks(self) -> Iterator[dict[str, Any]]:
        reals = max(self.counts) * self.kind.footprint(self.c, self.p)
        reals += 2 * self.kind.block_factor * self.c * self.p**2
        size = max(1, self.kind.capacity(self.device) // reals)
        shared = {key: x for key, (x, dims) in self.columns.items() if x.ndim == dims == 0}
        split = {
            key: split_batch(x, self.batch, dims, size)
            for key, (x, dims) in self.columns.items()
            if key not in shared
        }
        for pieces in zip(*split.values()) if self.batch.numel() else ():
            rows = shared | dict(zip(split, pieces))
            yield {
                key: x if key == "data" else _as_row(x, self.columns[key].event_dims, self.device)
                for key, x in rows.items()
            }

    def _samples(self, values: Array, weights: Tensor | None) -> tuple[Samples, Tensor | None]:
        """The samples of a chunk, and verdicts if some may be unusable."""
        ranks, verdicts, hidden, trusted = self.ranks, None, None, self.settings.trusted
        share: Tensor | float = 1 / max(sum(self.counts), 1)
        if weights is None and not sum(self.counts):
            weights = torch.zeros(len(values), 0, dtype=torch.float64, device=self.device)
        if weights is not None:
            mass = ranks.sum(weights.sum(-1, keepdim=True))
            verdicts = verdict(mass.squeeze(-1) == 0, Status.NO_WEIGHT)
            share = weights / mass.masked_fill(mass == 0, 1)
            hidden = weights == 0
            if weights.requires_grad:
                # A sound sample of weight 0 still has a derivative in that weight.
                with torch.no_grad():
                    faults = self.kind(values, share, None, self.device, ranks).defects(trusted)
                hidden &= False if faults is None else faults > 0
            hidden = hidden if hidden.any() else None
        samples = self.kind(values, share, hidden, self.device, ranks)
        samples.on_block, samples.scratch = self.on_block, self.scratch
        with torch.no_grad():
            faults = samples.defects(trusted)
        if faults is None and ranks.size > 1:
            faults = torch.zeros(len(values), 0, dtype=torch.uint8, device=self.device)
        if faults is not None:
            found = sample_verdict(faults, ranks)
            verdicts = found if verdicts is None else torch.maximum(found, verdicts)
        return samples, verdicts

    def _fit_chunk(self, rows: dict[str, Any]) -> Outputs:
        samples, verdicts = self._samples(rows.pop("data"), rows.pop("sample_weight", None))
        family = self.family.replace(
            **{k: rows.pop(k) for k in self.family.parameter_names if k in rows}
        )
        problem = Problem(
            samples, family, rows.pop("n", None), rows.pop("shrinkage", None), self.free_location
        )
        rows = {key: x.expand(samples.size, 1) if not x.ndim else x for key, x in rows.items()}

        def fit(problem: Problem, *values: Tensor) -> Outputs:
            own = dict(zip(rows, values))
            problem = self.prepare(problem, own)
            guess = Guess(own.pop("init", None), own.pop("init location", None))

            def run(problem: Problem, guess: Guess, *values: Tensor) -> Outputs:
                return self.estimate(problem, guess, dict(zip(own, values)))

            if not self.choose_shrinkage:
                return run(problem, guess, *own.values())
            return with_chosen_shrinkage(
                problem, self.settings, self.tracked, run, guess, *own.values()
            )

        return for_survivors(verdicts, fit, problem, *rows.values())

    def _raise_first(self, outputs: Outputs, done: int) -> None:
        row = int(outputs["verdict"].nonzero()[0])
        index = (
            np.add(np.unravel_index(done + row, self.batch), self.first_index) if self.batch else ()
        )
        figures = {
            key: outputs[key][row].item() for key in ("residual", "iterations") if key in outputs
        }
        packed = int(outputs["verdict"][row])
        maskable = bool(self.batch) and not self.settings.trusted
        raise failure(
            packed, self.name, tuple(map(int, index)), self.p, self.ranks, maskable, **figures
        )

    def run(self, data: Any, sample_weight: Any, shrinkage: Any, init: Any) -> dict[str, Any]:
        """The outputs in the batch's shape, on the data's device and in its precision."""
        if torch.compiler.is_compiling():
            # A solver's control flow depends on its data, so there is no graph to capture.
            return torch.compiler.disable(self.run)(data, sample_weight, shrinkage, init)
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return self.run(data, sample_weight, shrinkage, init)
        refuse_transforms()
        self.ranks.together(lambda: self._convert(data, sample_weight, shrinkage, init))
        self._agree()
        results = Collector(self)
        # One large problem has no known end, so its bar counts the blocks that it reads.
        alone = self.batch.numel() == 1
        total, unit = (None, "block") if alone else (self.batch.numel(), "problem")
        with progress_bar(self.settings.progress, total, unit) as advance:
            self.on_block = advance if alone else None
            for rows in self._chunks():
                outputs = self._fit_chunk(rows)
                sound = not outputs["verdict"].any()
                if not sound and self.settings.on_failure == "raise":
                    self._raise_first(outputs, results.done)
                results.add(outputs, sound)
                advance(len(outputs["verdict"]))
        return results.finish()


def _as_row(value: Tensor, event_dims: int, device: torch.device) -> Tensor:
    """Per-problem numbers become a column, which broadcasts against the samples."""
    return (value.unsqueeze(-1) if value.ndim and not event_dims else value).to(device)
