"""A data-driven amount of shrinkage."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..linalg.basics import frobenius_inner, identity_like, real_view, trace, traceless
from .pipeline import Guess, Outputs, estimate, for_survivors
from .problem import Problem, Settings
from .samples import Frame

_PILOT_RANGE = (1e-3, 0.5)


def _amount(problem: Problem, weights: Tensor, location: Tensor | None, n: Tensor) -> Tensor:
    """Ledoit and Wolf's ratio of noise to structure, on the samples as a pilot fit weighs them."""
    samples = problem.samples
    share = samples.shares()
    frame = Frame(torch.eye(samples.p, dtype=samples.dtype, device=samples.device)[None])
    if problem.free_location and location is not None:
        origin = real_view(location).unsqueeze(-1)
        frame = frame._replace(origin=origin, offset=torch.zeros_like(origin))
    mean = samples.sum(weights * share, frame)
    unit = trace(mean).unsqueeze(-1)
    mean, weights = mean / unit.unsqueeze(-1), weights / unit
    frame = frame._replace(whitener=identity_like(mean).expand_as(mean))
    spread = samples.mean(weights.square() * samples.squared_norms(samples.view(frame)))
    norm2 = frobenius_inner(mean, mean).unsqueeze(-1)
    # A few matrices can agree by chance, so the noise is at least a Wishart's.
    noise = torch.maximum(spread - norm2, (1 - norm2) / n)
    structure = frobenius_inner(traceless(mean), traceless(mean)).unsqueeze(-1)
    noise = noise / samples.effective_count()
    return noise / torch.maximum(structure, noise).clamp_min(1e-300)


def with_chosen_shrinkage(
    problem: Problem, settings: Settings, tracked: bool, run: Callable[..., Outputs], *rows: Any
) -> Outputs:
    """Call ``run(problem, *rows)`` with the amount that a pilot fit suggests."""
    samples = problem.samples
    # The pilot needs only enough shrinkage to exist when there are few samples.
    rank = samples.effective_count() * (samples.p if problem.n is None else problem.n)
    mild = (samples.p / rank).square().clamp(*_PILOT_RANGE)
    tuned = settings._replace(method="auto", keep_history=False, lean=False)
    pilot = estimate(problem._replace(shrinkage=mild), Guess(), tuned, tracked)

    def final(
        problem: Problem, weights: Tensor, location: Tensor, n: Tensor, *rows: Any
    ) -> Outputs:
        amount = _amount(
            problem, weights, location, n.unsqueeze(-1) if problem.n is None else problem.n
        )
        return run(problem._replace(shrinkage=amount), *rows) | {"shrinkage": amount.squeeze(-1)}

    found = [pilot.get(key) for key in ("weights", "location", "n")]
    return for_survivors(pilot["verdict"], final, problem, *found, *rows)
