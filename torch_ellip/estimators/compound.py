"""Joint estimation of location, textures and scatter."""

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..families import StudentT, Tyler
from ..families.base import Parameter
from ..families.weights import Textured
from ..linalg.basics import factor_logdet, identity_like, real_view
from ..linalg.factor import cholesky, whitener
from ..solver.failures import Status, status_of
from ..solver.loop import per_problem
from .arguments import as_bounded
from .driver import Column
from .elliptical import EllipticalJob
from .pipeline import Guess, Outputs, blank, estimate, for_survivors
from .problem import Problem, Settings
from .regularization import chosen_floor, nearest_form
from .results import CompoundGaussianFit

# Without regularization the likelihood has no minimum, so ε stays this far below the nearest
# samples: too small to move a stationary point, and enough to keep a collapse finite.
_LEAST_FLOOR = {"auto": 1e-40, "cg": 1e-10, "adam": 1e-10}
_PILOT_OUTPUTS = ("forms", "location", "scatter")


class CompoundJob(EllipticalJob):
    def __init__(self, regularization: Any, settings: Settings) -> None:
        super().__init__(Tyler(), "joint", settings)
        self.regularization = regularization

    def check_family(self) -> None:
        if self.settings.method != "auto" and self.ranks.size > 1:
            raise InputError('Textures cannot be descended across ranks. Use method="auto".')

    def add_columns(self) -> None:
        super().add_columns()
        if not (isinstance(self.regularization, str) and self.regularization == "auto"):
            given = as_bounded(self.regularization, "regularization", math.inf, self.home)
            self.columns["regularization"] = Column(given)

    def event_shapes(self) -> dict[str, tuple[int, ...]]:
        return super().event_shapes() | {
            "textures": (self.count,),
            "regularization": (),
            "collapsed": (),
        }

    def estimate(self, problem: Problem, guess: Guess, rows: dict[str, Tensor]) -> Outputs:
        """The likelihood has many local minima, so it is entered from Tyler's joint estimate."""
        given = rows.get("regularization")
        pilot = self._pilot(problem, self.tracked and given is None)
        found = [pilot.get(key) for key in _PILOT_OUTPUTS]
        return for_survivors(pilot["verdict"], self._refine, problem, guess, given, *found)

    def fit(
        self, X: Any, sample_weight: Any, shrinkage: Any, init: Any = None
    ) -> CompoundGaussianFit:
        return CompoundGaussianFit(**self.run(X, sample_weight, shrinkage, init))

    def _pilot(self, problem: Problem, tracked: bool) -> Outputs:
        tuned = self.settings._replace(method="auto", keep_history=False, max_iter=None)
        tyler = estimate(problem, Guess(), tuned, tracked)
        few = problem.samples.effective_count().squeeze(-1) <= 2 * problem.samples.p + 4
        (index,) = (few & (tyler["verdict"] > 0)).nonzero(as_tuple=True)
        if not len(index):
            return tyler
        # With few samples Tyler's estimate may not exist, but one with lighter tails does.
        student = StudentT(4.0 * problem.samples.c * problem.samples.p)
        other = estimate(problem.select(index)._replace(family=student), Guess(), tuned, tracked)
        if "forms" in other:
            sound = per_problem(
                status_of(other["verdict"]) <= Status.NOT_CONVERGED, other["scatter"]
            )
            scatter = torch.where(sound, other["scatter"], identity_like(other["scatter"]))
            unit = (factor_logdet(cholesky(scatter)) / problem.samples.p).exp()
            other["forms"] = other["forms"] * unit.unsqueeze(-1)
        for key in ("verdict", *_PILOT_OUTPUTS):
            if key in other:
                rows = tyler.get(key, blank(other[key], problem.samples.size))
                tyler[key] = rows.index_copy(0, index, other[key])
        return tyler

    def _refine(
        self,
        problem: Problem,
        guess: Guess,
        given: Tensor | None,
        forms: Tensor,
        location: Tensor,
        scatter: Tensor,
    ) -> Outputs:
        samples = problem.samples
        if given is None:
            floor = chosen_floor(samples, forms)
            used = floor / samples.c
        else:
            least = _LEAST_FLOOR[self.settings.method] * nearest_form(samples, forms)
            floor, used = torch.maximum(samples.c * given, least), given
        guess = Guess(
            whitener(scatter.detach()) if guess.whitener is None else guess.whitener,
            real_view(location.detach()).unsqueeze(-1) if guess.origin is None else guess.origin,
        )
        outputs = estimate(
            problem._replace(family=Textured(floor)), guess, self.settings, self.tracked
        )
        if "forms" not in outputs:
            return outputs
        limits = torch.finfo(samples.result_dtype)
        collapsed = (samples.c * used < floor) & (samples.least(outputs["forms"].detach()) < floor)
        return outputs | {
            "weights": outputs["weights"].clamp_max(limits.max),
            "textures": ((outputs["forms"] + floor) / problem.d).clamp_min(limits.tiny),
            "regularization": used.squeeze(-1),
            "collapsed": collapsed.squeeze(-1),
        }


def fit_compound_gaussian(
    X: Any,
    regularization: Parameter | str = "auto",
    *,
    sample_weight: Any = None,
    shrinkage: Parameter | str = 0.0,
    init: Any = None,
    method: str = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    on_failure: str = "raise",
    keep_history: bool = False,
    progress: bool = False,
    device: Any = None,
    process_group: Any = None,
) -> CompoundGaussianFit:
    """Fit xᵢ ~ N(μ, τᵢ·Σ), det Σ = 1, by minimizing Σᵢ [p·log τᵢ + (tᵢ + ε)/τᵢ].

    Args:
        X: ``(..., n, p)``, one sample per row.
        regularization: ε, in the data's units squared. "auto" chooses it from the data, affine
            equivariantly. 0 is the published estimator, which often collapses onto one sample:
            see ``fit.collapsed``.
        init: a starting scatter, a (location, scatter) pair, or an earlier fit. The default is
            Tyler's joint estimate.
        method: "cg" and "adam" descend on the product manifold; "auto" eliminates the textures.

    The other arguments and the errors are those of ``fit_wishart``.
    """
    settings = Settings(
        method, tol, max_iter, on_failure, keep_history, progress, device, process_group
    )
    return CompoundJob(regularization, settings).fit(X, sample_weight, shrinkage, init)
