"""The search for a mixture's components, past the local maxima at which EM stops."""

import math
from typing import Any

import torch
from torch import Tensor

from ..estimators.median import DEVIATION
from ..linalg.basics import hermitian_dimension, real_entries
from .expectation import Components, Expectation
from .scores import precisions_and_logdets

SEARCH_STEPS = 15
_OUTLYING_DEVIATIONS = 10.0
_SMALL = 1e-3
# Each round tries the best few of some candidates, in place of the least useful components.
_CANDIDATES, _TRIED, _REPLACED = 32, 3, 2


def _drawn(odds: Tensor, count: int, generator: Any) -> Tensor:
    return odds.cpu().multinomial(count, True, generator=generator).to(odds.device)


def seeds(step: Expectation, shape: tuple[int, int], generator: Any) -> Tensor:
    """k-means++, with a divergence that approximates half the squared Riemannian distance."""
    covariances, share, p = step.covariances, step.share, step.covariances.shape[-1]
    nearest, odds, chosen = math.inf * share.expand(shape[0], -1), share.expand(shape[0], -1), []
    for _ in range(shape[1]):
        index = _drawn(odds, 1, generator).squeeze(-1)
        precisions, own = precisions_and_logdets(covariances[index])
        traces = real_entries(precisions) @ real_entries(covariances).T
        gap = step.logdets - own.unsqueeze(-1)
        nearest = torch.minimum(nearest, p * (traces / p).log() - gap + gap.square() / (2 * p))
        # The cap keeps a few wild outliers from taking every seed.
        cap = 10 * nearest.quantile(0.9, -1, keepdim=True)
        odds = torch.minimum(nearest, cap).clamp_min(1e-12) * share
        chosen.append(index)
    return covariances[torch.stack(chosen, 1)]


def outlying(likelihoods: Tensor, margin: float) -> float:
    """The floor under which a matrix is an outlier: at least ``margin`` below the usual."""
    middle = likelihoods.median()
    spread = DEVIATION * (likelihoods - middle).abs().median()
    return float(middle - (_OUTLYING_DEVIATIONS * spread).clamp_min(margin))


def best_start(
    step: Expectation, shape: tuple[int, int], generator: Any, trims: bool
) -> tuple[Expectation, Components]:
    """Hard clusters from k-means++ seeds. If it ``trims``, they compete above one floor."""
    uniform = step.share.new_full(shape, -math.log(shape[1]))
    start = Components(seeds(step, shape, generator), uniform, uniform[:, 0])
    found = step.run(start, SEARCH_STEPS).answer
    if not trims:
        return step, found.best()
    each = torch.cat([step.assign(*(x[k, None] for x in found[:2]))[2] for k in range(shape[0])])
    floor = min(outlying(likelihoods, 1e-6) for likelihoods in each)
    best = found._replace(likelihood=each.clamp_min(floor) @ step.share).best()
    return step._replace(floor=floor), best


def _gains(relative: Tensor, proportion: float, share: Tensor) -> Tensor:
    others = relative.new_full((), math.log1p(-proportion))
    return torch.logaddexp(relative + math.log(proportion), others) @ share


def _swaps(step: Expectation, components: Components, generator: Any) -> Components:
    """Starts in which a component that is little missed moves to ill-explained matrices."""
    centers, log_proportions, _ = components
    _, members, likelihoods = (
        x[0] for x in step._replace(hard=False).assign(centers, log_proportions)
    )
    likelihoods, count = likelihoods.clamp_min(step.floor), centers.shape[1]
    without = (likelihoods + (1 - members).clamp_min(1e-300).log()).clamp_min(step.floor)
    replaced = (without @ step.share).topk(min(_REPLACED, count)).indices

    odds = (likelihoods.median() - likelihoods).clamp_min(1e-12).square() * step.share
    candidates = step.covariances[_drawn(odds, _CANDIDATES, generator).unique()] * step.unit()
    # What each would gain as a component of a usual size, or as a small one.
    relative = step.logits(candidates)[1] - likelihoods
    gains = torch.stack([_gains(relative, size, step.share) for size in (1 / count, _SMALL)]).amax(
        0
    )
    tried = candidates[gains.topk(min(_TRIED, len(gains))).indices]

    places = replaced.repeat_interleave(len(tried))
    moved = torch.nn.functional.one_hot(places, count).bool()
    centers = torch.where(
        moved[..., None, None], tried.repeat(len(replaced), 1, 1)[:, None], centers
    )
    log_proportions = log_proportions.masked_fill(moved, -math.log(count)).log_softmax(-1)
    return Components(centers, log_proportions, log_proportions[:, 0])


def improved(step: Expectation, components: Components, generator: Any) -> Components | None:
    """The best of one round of swaps, if it gains more than chance would give."""
    if components.centers.shape[1] == 1:
        return None
    found = step.run(_swaps(step, components, generator), SEARCH_STEPS).answer.best()
    chance = hermitian_dimension(components.centers) * float(step.share.square().sum())
    return found if found.likelihood > components.likelihood + chance else None
