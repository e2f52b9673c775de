"""Assemble the outputs of a fit from its chunks."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._arrays import double_dtype
from ..solver.failures import Status, status_of
from ..solver.loop import per_problem
from .pipeline import Outputs, blank

if TYPE_CHECKING:
    from .driver import Job


class Collector:
    """A failed problem has NaN, or its last iterate, and no gradient."""

    def __init__(self, job: "Job") -> None:
        self.job, self.done = job, 0
        real = job.dtype.to_real()
        shapes = job.event_shapes() | {"residual": (), "iterations": (), "verdict": ()}
        shapes |= dict.fromkeys(job.family.unknowns(), ())
        shapes |= {"shrinkage": ()} if job.choose_shrinkage else {}
        dtypes = dict.fromkeys(("scatter", "location"), job.dtype)
        dtypes |= dict.fromkeys(("iterations", "verdict"), torch.long) | {"collapsed": torch.bool}
        # Kotz's r can lie far outside the range of float32.
        dtypes |= dict.fromkeys(job.family.unknowns(), torch.float64)
        dtypes["whitener"] = double_dtype(job.dtype)
        self.specs = {key: (shape, dtypes.get(key, real)) for key, shape in shapes.items()}
        self.parts: dict[str, list[Tensor]] = {key: [] for key in shapes}
        self.histories: list[Tensor] = []

    def _blank(self, key: str, size: int) -> Tensor:
        shape, dtype = self.specs[key]
        return blank(torch.empty((0, *shape), dtype=dtype, device=self.job.home), size)

    def add(self, outputs: Outputs, sound: bool) -> None:
        status = status_of(outputs["verdict"])
        size = len(status)
        self.done += size
        for key, (_, dtype) in self.specs.items():
            value = outputs.get(key)
            if value is not None and not sound and key not in ("verdict", "iterations", "residual"):
                fill = 0 if dtype == torch.bool else torch.nan
                rough = value.detach().masked_fill(
                    per_problem(status > Status.NOT_CONVERGED, value), fill
                )
                value = torch.where(per_problem(status == 0, value), value, rough)
            self.parts[key].append(
                self._blank(key, size) if value is None else value.to(self.job.home, dtype)
            )
        if self.job.settings.keep_history:
            self.histories.append(
                outputs.get("history", status.new_empty(size, 0, dtype=torch.float64))
            )

    def finish(self) -> dict[str, Any]:
        job = self.job
        fields: dict[str, Any] = {}
        for key, (shape, _) in self.specs.items():
            parts = self.parts.pop(key) or [self._blank(key, 0)]
            fields[key] = (torch.cat(parts) if len(parts) > 1 else parts[0]).reshape(
                job.batch + shape
            )
        if job.tracked and not fields.get("whitener", fields["scatter"]).requires_grad:
            # Every problem failed, and backward should still give zeros.
            live = [x for x, _ in job.columns.values() if getattr(x, "requires_grad", False)]
            zero = sum(x.flatten()[:0].sum().real for x in live)
            fields |= {
                key: fields[key] + zero
                for key in ("scatter", "location", "weights")
                if key in fields
            }
        fields["status"] = status_of(fields.pop("verdict"))
        fields["converged"] = fields["status"] == 0
        fields["family"] = job.family.replace(
            **{key: fields.pop(key) for key in job.family.unknowns()}
        )
        if not job.choose_shrinkage:
            given = (
                job.columns["shrinkage"].values
                if "shrinkage" in job.columns
                else fields["residual"].new_zeros(())
            )
            fields["shrinkage"] = given.to(job.dtype.to_real()).expand(job.batch)
        fields["history"] = None
        if self.histories:
            width = max(part.shape[1] for part in self.histories)
            padded = [
                torch.nn.functional.pad(x, (0, width - x.shape[1]), value=torch.nan)
                for x in self.histories
            ]
            fields["history"] = torch.cat(padded).to(job.home).view(*job.batch, width)
        return fields
