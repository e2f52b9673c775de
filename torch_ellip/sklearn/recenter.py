"""Transfer between recordings, subjects or dates."""

from collections.abc import Hashable, Iterator
from datetime import date
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from .._typing import ArrayLike, Device
from ..errors import InputError
from ..models.inputs import checked_covariances
from ..models.recentring import Recentring, fit_recentring
from .base import MatrixTransformer, StackEstimator
from .stream import Reservoir, streamed_matrices

# A centre of fewer matrices would take most of what tells them apart.
_FEWEST = 4


def _members(domains: Any, X: Any, rows: Any) -> Iterator[tuple[Any, np.ndarray]]:
    """Each domain, and the places of its matrices among the ``rows`` of ``X`` that hold data."""
    count = len(X)
    labels = domains.numpy(force=True) if isinstance(domains, Tensor) else np.asarray(domains)
    if labels.ndim == 2 and len(labels) == count and labels.shape[1] > 1:
        labels = np.fromiter(map(tuple, labels.tolist()), object, count)
    elif labels.size and isinstance(labels.flat[0], date):
        # A date must meet its domain again, whichever library holds it.
        labels = labels.astype("datetime64[us]")
    if not labels.ndim:
        if len(rows):
            yield labels[()], np.arange(len(rows))
        return
    if labels.shape != (count,):
        raise InputError(f"domains must be one label, or {count}; got shape {labels.shape}.")
    try:
        names, codes, sizes = np.unique(labels[rows], return_inverse=True, return_counts=True)
        is_sound = bool((names == names).all())
    except TypeError:
        is_sound = False
    if not is_sound:
        raise InputError("domains has missing labels, or labels of mixed types. Give each one.")
    yield from zip(names, np.split(codes.argsort(kind="stable"), sizes.cumsum()[:-1]))


def _require_enough(name: Hashable, count: int) -> None:
    if count < _FEWEST:
        owner = "X" if name is None else f"Domain {name}"
        raise InputError(
            f"{owner} has {count} matrices that hold data, and a centre needs {_FEWEST}. Pass more "
            "at once, or collect them with partial_fit."
        )


class Recenter(MatrixTransformer, StackEstimator):
    """Whiten the covariances ``(N, p, p)`` of each domain by its own robust centre, with no labels.

    ``domains`` holds a label of any type for each matrix, or one for all. It is requested by
    default, so with scikit-learn's metadata routing on, a ``Pipeline`` passes it. A domain that
    ``transform`` has not met is centred on the matrices that it is given.

    The result does not depend on any channel's unit, in any domain. A direction that a whole domain
    lacks, as after an average reference, gets each matrix's mean power. A matrix that holds no data
    gives zeros. Fitting sets ``centers_``, ``whiteners_`` and ``ranks_``, each a dict by domain.

    Args:
        half_life: in ``partial_fit``, the number of a domain's later matrices that halve one's
            weight. By default nothing is forgotten.
        device: compute there.

    Example:
        >>> from torch_ellip.sklearn import Recenter
        >>> C = te.EllipticalWishart(20, torch.eye(3) / 20).sample((40,))
        >>> Recenter().fit_transform(C, domains=["ann", "bob"] * 20).shape
        (40, 3, 3)

    Reference:
        P. Zanini and co-authors, "Transfer learning: a Riemannian geometry framework with
        applications to brain-computer interfaces", IEEE Transactions on Biomedical Engineering,
        2018.
    """

    __metadata_request__fit: ClassVar = {"domains": True}
    __metadata_request__partial_fit: ClassVar = {"domains": True}
    __metadata_request__transform: ClassVar = {"domains": True}

    def __init__(self, *, half_life: float | None = None, device: Device = None) -> None:
        self.half_life = half_life
        self.device = device

    def _start(self, p: int) -> None:
        self.p_ = p
        self.centers_: dict[Hashable, np.ndarray] = {}
        self.whiteners_: dict[Hashable, np.ndarray] = {}
        self.ranks_: dict[Hashable, int] = {}
        self._reservoirs: dict[Hashable, Reservoir] = {}

    def _learn(self, name: Hashable, matrices: np.ndarray, weights: np.ndarray) -> None:
        center, frame, self.ranks_[name] = fit_recentring(self._on_device(matrices), weights)
        self.centers_[name], self.whiteners_[name] = (x.numpy(force=True) for x in (center, frame))

    def _require_domains(self, domains: Any) -> None:
        if domains is None and self.centers_ and None not in self.centers_:
            raise InputError(
                "This Recenter was fitted with domains, so pass domains here too. In a Pipeline, "
                "call sklearn.set_config(enable_metadata_routing=True) first. Named scorers and "
                "cross_val_predict route nothing to predict: for those, transform the matrices "
                "beforehand, which uses no labels."
            )

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        domains: ArrayLike | None = None,
    ) -> Self:
        matrices, weights, rows = streamed_matrices(X, sample_weight, None)
        groups = list(_members(domains, X, rows))
        for name, own in groups or [(None, rows)]:
            _require_enough(name, len(own))
        self._start(matrices.shape[-1])
        for name, own in groups:
            self._learn(name, *(part := (matrices[own], weights[own])))
            self._reservoirs[name] = Reservoir.after_fit(*part, self.half_life)
        return self

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        domains: ArrayLike | None = None,
    ) -> Self:
        """Add matrices to their domains' streams. The other domains stay as they are."""
        matrices, weights, rows = streamed_matrices(X, sample_weight, getattr(self, "p_", None))
        if not hasattr(self, "p_"):
            self._start(matrices.shape[-1])
        self._require_domains(domains)
        for name, own in _members(domains, X, rows):
            reservoir = self._reservoirs.setdefault(name, Reservoir(matrices))
            reservoir.add(matrices[own], weights[own], self.half_life)
            if reservoir.is_due:
                self._learn(name, *reservoir.sample())
        return self

    def _recentring(self, name: Hashable, matrices: Tensor) -> Recentring:
        if name not in self.centers_:
            _require_enough(name, len(matrices))
            return fit_recentring(matrices)
        stored = self.centers_[name], self.whiteners_[name]
        center, frame = (torch.tensor(x, device=matrices.device) for x in stored)
        return Recentring(center, frame, self.ranks_[name])

    @torch.no_grad()
    def transform(self, X: ArrayLike, *, domains: ArrayLike | None = None) -> np.ndarray:
        check_is_fitted(self)
        self._require_domains(domains)
        inputs = checked_covariances(self._on_device(X), p=self.p_)
        matrices, is_complex = inputs.covariances, any(map(np.iscomplexobj, self.centers_.values()))
        found = torch.empty_like(
            matrices, dtype=inputs.dtype.to_complex() if is_complex else inputs.dtype
        )
        for name, own in _members(domains, X, inputs.rows().numpy(force=True)):
            some = matrices[own]
            # A new domain's rank depends on the precision in which it came.
            recentred = self._recentring(name, some.to(inputs.dtype))(some)
            found[own] = recentred.to(found.dtype)
        return inputs.restored(found, 0.0).numpy(force=True)

    def fit_transform(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        domains: ArrayLike | None = None,
    ) -> np.ndarray:
        return self.fit(X, y, sample_weight, domains=domains).transform(X, domains=domains)
