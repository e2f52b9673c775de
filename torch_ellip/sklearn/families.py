"""A family as a parameter: named by a string, and with parameters that a grid search can set."""

import inspect
from typing import Any, Self

from sklearn.base import BaseEstimator

from ..errors import InputError, require_choice
from ..families import (
    BetaPrime,
    Family,
    Gaussian,
    GeneralizedGaussian,
    Huber,
    Kotz,
    StudentT,
    Tyler,
    Weibull,
)
from ..families.base import require_family

_NAMED: dict[str, type[Family]] = {
    "gaussian": Gaussian,
    "student": StudentT,
    "huber": Huber,
    "tyler": Tyler,
    "beta_prime": BetaPrime,
    "kotz": Kotz,
    "weibull": Weibull,
    "generalized_gaussian": GeneralizedGaussian,
}
_BY_CLASS = {kind.__name__.lower(): kind for kind in _NAMED.values()} | {"t": StudentT}
_PREFIX = "family__"


def as_family(family: Any, *others: str) -> Any:
    """The family that a string names, unless it is one of ``others``. A class's name works too."""
    if not isinstance(family, str) or family in others:
        return family
    kind = _NAMED.get(family.lower()) or _BY_CLASS.get(family.lower().replace("_", ""))
    if kind is None:
        require_choice("family, if a string,", family, (*_NAMED, *others))
    assert kind is not None
    return kind()


def vector_family(family: Any, assume_centered: bool) -> Family | None:
    """None stands for the compound Gaussian."""
    if isinstance(family := as_family(family, "compound"), str):
        if assume_centered:
            raise InputError("About a known location the compound Gaussian is Tyler(). Use that.")
        return None
    require_family(family or Huber())
    return family or Huber()


def _arguments(family: Any) -> dict[str, Any]:
    if not isinstance(family, Family):
        return {}
    names = inspect.signature(type(family)).parameters
    return {name: getattr(family, name) for name in names if hasattr(family, name)}


class FamilyEstimator(BaseEstimator):
    """Setting ``family__nu`` replaces the family, so that the caller's stays as it was."""

    family: Any

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        own = _arguments(self.family) if deep else {}
        return super().get_params(deep) | {_PREFIX + name: x for name, x in own.items()}

    def set_params(self, **params: Any) -> Self:
        nested = {
            k.removeprefix(_PREFIX): params.pop(k) for k in [*params] if k.startswith(_PREFIX)
        }
        super().set_params(**params)
        if nested:
            family = as_family(self.family, "compound")
            if unknown := nested.keys() - (own := _arguments(family)):
                raise InputError(
                    f"family={family!r} has no parameter {min(unknown)}. Set a family that has, as "
                    'in family="student" for family__nu.'
                )
            self.family = type(family)(**own | nested)
        return self
