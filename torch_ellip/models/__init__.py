"""Classification and clustering of sample covariances, in torch and on any device."""

from .discriminant import Discriminant, fit_discriminant
from .mixture import Mixture, fit_mixture

__all__ = ["Discriminant", "Mixture", "fit_discriminant", "fit_mixture"]
