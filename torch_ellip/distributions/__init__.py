"""torch.distributions classes, real or circular complex by dtype."""

from . import transforms as transforms
from .compound import CompoundGaussian
from .elliptical import Elliptical
from .wishart import EllipticalWishart

__all__ = ["CompoundGaussian", "Elliptical", "EllipticalWishart"]
