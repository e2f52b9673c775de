"""How far whitened matrices lie from the identity, and the powers that change it."""

from typing import NamedTuple, Self

from torch import Tensor

from ..estimators.groups import Groups
from ..linalg.basics import frobenius_inner, trace
from ..linalg.functions import matrix_function
from ..linalg.spectra import Exp, Floor, FlooredLog

# A null direction counts as one this far below the mean eigenvalue, as after a default ReEig.
_FLOOR = 1e-4
# Equal matrices have no dispersion to divide by.
_LEAST_DISTANCE = 1e-3
# The norm of a result's logarithm, beyond which an artefact's square would overflow.
_FARTHEST = 30.0


class Spread(NamedTuple):
    """Each matrix's logarithm, the log of its root mean square eigenvalue, and if it holds data."""

    logarithms: Tensor
    log_distances: Tensor
    alive: Tensor

    @classmethod
    def of(cls, whitened: Tensor) -> Self:
        logs = matrix_function(whitened, FlooredLog(Floor(_FLOOR)))
        squares = frobenius_inner(logs, logs) / logs.shape[-1] + _LEAST_DISTANCE**2
        return cls(logs, squares.log() / 2, trace(whitened.detach()) > 0)

    def log_dispersions(self, groups: Groups) -> Tensor:
        return groups.level(self.log_distances, self.alive)

    def raised(self, log_powers: Tensor) -> Tensor:
        limits = _FARTHEST / self.logarithms.shape[-1] ** 0.5 * (-self.log_distances).exp()
        powers = log_powers.exp().minimum(limits)
        return matrix_function(self.logarithms * powers[:, None, None], Exp())
