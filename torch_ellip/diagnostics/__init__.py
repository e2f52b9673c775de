"""How far to trust a fit of matrices. Everything is batched like the fit."""

from .accuracy import ConfidenceRegion, confidence_region, cramer_rao_bound
from .change import change_test
from .common import TestResult
from .goodness import goodness_of_fit
from .omnibus import ChangeResult, omnibus_test
from .outliers import outlier_p_values, tail_probabilities

__all__ = [
    "ChangeResult",
    "ConfidenceRegion",
    "TestResult",
    "change_test",
    "confidence_region",
    "cramer_rao_bound",
    "goodness_of_fit",
    "omnibus_test",
    "outlier_p_values",
    "tail_probabilities",
]
