"""From the engine's rows to the fields of a result, in the batch's shape and precision."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fitting.batch import Batch
from ..fitting.failures import status_of
from ..fitting.solution import Solution, unknown_names
from ..fitting.structures.low_rank import Ranked
from ..linalg.basics import scaled
from .any_rank import outer
from .median import shared_median
from .recipe import Recipe


class Fields(NamedTuple):
    batch: Batch
    solution: Solution

    def shaped(self, rows: Any) -> Tensor:
        shape = self.batch.shape
        return rows if len(shape) == 1 else rows.reshape((*shape, *rows.shape[1:]))

    def real(self, rows: Any) -> Tensor:
        dtype = self.batch.dtype.to_real()
        return self.shaped(rows if rows.dtype == dtype else rows.to(dtype))

    def given(self, value: Any) -> Tensor:
        """An argument, for each problem."""
        shape, dtype = self.batch.shape, self.batch.dtype.to_real()
        if isinstance(value, Tensor):
            return self.real(value.squeeze(-1)) if value.ndim else value.to(dtype).expand(shape)
        return torch.full(shape, value or 0.0, dtype=dtype, device=self.batch.home)

    def scatter(self, standard: Tensor) -> Tensor:
        """In the data's units."""
        if (units := self.batch.rows.units) is not None:
            standard = scaled(standard, outer(units))
        return self.shaped(standard.to(self.batch.dtype))

    def estimated(self, name: str) -> Tensor:
        return self.solution.values.unknowns[unknown_names(self.batch).index(name)]

    def common(self) -> dict[str, Any]:
        """Those of a ``Fit``."""
        solution, family, rank = self.solution, self.batch.request.family, self.batch.rows.rank
        is_ranked = isinstance(self.batch.request.structure, Ranked)
        # A fit that raises on failure has no verdict but success.
        masked = self.batch.settings.on_failure == "mask"
        status = self.shaped(status_of(solution.verdicts) if masked else solution.verdicts)
        # Estimates stay in double precision: Kotz's r can lie far outside the range of float32.
        if names := self.batch.family.unknowns():
            family = family.replace(**{name: self.shaped(self.estimated(name)) for name in names})
        return {
            "converged": status.logical_not(),
            "status": status,
            "iterations": self.shaped(solution.iterations),
            "residual": self.real(solution.residual),
            "weights": self.real(solution.values.weights),
            "family": family,
            "shrinkage": self.given(self.batch.rows.shrinkage),
            "rank": self.shaped(rank)[..., 0] if is_ranked else None,
            "history": None if solution.history is None else self.shaped(solution.history),
        }

    def of_vectors(self) -> dict[str, Any]:
        """Those of an ``EllipticalFit``."""
        batch, (scatter, weights, location, *_), median = self.batch, self.solution.values, None
        assert location is not None
        location = location if batch.rows.units is None else scaled(location, batch.rows.units)
        if batch.ranks.size > 1 and not batch.family.fixes_scale:
            median = self.real(shared_median(weights, batch.rows.sample_weight, batch.ranks))
        return self.common() | {
            "location": self.shaped(location.to(batch.dtype)),
            "scatter": self.scatter(scatter),
            "count": self.given(batch.effective_count()).detach(),
            "_shared_median": median,
            "_recipe": Recipe.of(batch),
        }
