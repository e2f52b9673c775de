"""A classifier of sample covariances, with a centre for each class."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._typing import ArrayLike
from ..families import DensityGenerator
from ..linalg.basics import field_size, frobenius_inner
from ..linalg.factor import whitener
from .inputs import Inputs, model_inputs
from .scores import center_scores, precisions_and_logdets
from .spectral_scores import (
    Usual,
    log_spectra,
    spectral_scores,
    without_null,
)

# The entries of the spectra that are held at once.
_BLOCK = 2**18


class Discriminant(NamedTuple):
    """A fitted classifier.

    Attributes:
        p: the size of its input.
        channels: the independent channels, on which it works.
        centers: the class centres on those channels, at the covariances' scale.
        n: the effective degrees of freedom.
        family: the family if one was given, with estimated parameters filled in.
        priors: the class probabilities before the data.
        temperature: the divisor of the log-likelihoods.
        denoising: the level at which the centres' differences were shrunk.
        usual: with no family, six numbers that say how training matrices differ from their centres.
        handicaps: with no family, the share that each centre's own error adds to a divergence.
        filling: with no family, how far singular matrices are drawn toward the mean centre.

    Example:
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> y = np.arange(40) % 2
        >>> C[y == 1, 0, 0] *= 9
        >>> te.models.fit_discriminant(C, y).centers.shape
        torch.Size([2, 3, 3])
    """

    p: int
    channels: Tensor
    centers: Tensor
    n: float
    family: DensityGenerator | None
    priors: Tensor
    temperature: float
    denoising: float
    usual: Tensor | None = None
    handicaps: Tensor | None = None
    filling: float = 0.0

    def _scores(self, covariances: Tensor) -> Tensor:
        if self.family is not None:
            return center_scores(covariances, self.centers, self.n, self.family)
        assert self.usual is not None and self.handicaps is not None
        logs = spectra(covariances.unsqueeze(-3), self.centers, self.centers, self.filling)
        precision = self.usual.new_full((), field_size(self.centers) * self.n / 2)
        scores, unit = spectral_scores(logs, Usual(*self.usual), precision)
        return scores + unit * self.handicaps

    def _inputs(self, X: Any) -> Inputs:
        return model_inputs(X, self.p, self.channels, self.centers[0])

    def _blocks(self, covariances: Tensor) -> tuple[Tensor, ...]:
        return covariances.split(max(1, _BLOCK // self.centers.shape[:2].numel()))

    def _likelihoods(self, covariances: Tensor) -> Tensor:
        """Calibrated, in logarithms, and up to a constant."""
        return torch.cat([self._scores(x) for x in self._blocks(covariances)]) / self.temperature

    def logits(self, X: ArrayLike) -> Tensor:
        """``(N, classes)``, whose softmax is the calibrated posterior: the priors, for no data."""
        inputs = self._inputs(X)
        return inputs.restored(self._likelihoods(inputs.covariances), 0.0) + self.priors.log()

    def distances(self, X: ArrayLike) -> Tensor:
        """``(N, classes)``: the affine-invariant distance to each centre; 0 for no data."""
        inputs, centers = self._inputs(X), self.centers
        found = [
            without_null(spectra(x.unsqueeze(-3), centers, centers, self.filling)).norm(dim=-1)
            for x in self._blocks(inputs.covariances)
        ]
        return inputs.restored(torch.cat(found), 0.0)


def spectra(matrices: Tensor, centers: Tensor, everyone: Tensor, filling: float) -> Tensor:
    """``log_spectra`` about centres. A null space would swamp them, so ``filling`` fills it."""
    if filling:
        inverses, _ = precisions_and_logdets(everyone)
        target = (everyone / frobenius_inner(everyone, inverses.mean(0))[:, None, None]).mean(0)
        inverse = precisions_and_logdets(target)[0] * (filling / target.shape[-1])
        matrices, centers = (
            x + frobenius_inner(x, inverse)[..., None, None] * target for x in (matrices, centers)
        )
    return log_spectra(matrices, whitener(centers))
