"""Classification and clustering of sample covariances, in torch and on any device."""

from .discriminant import Discriminant
from .discriminant_fit import fit_discriminant
from .mixture import Mixture, fit_mixture

__all__ = ["Discriminant", "Mixture", "fit_discriminant", "fit_mixture"]
