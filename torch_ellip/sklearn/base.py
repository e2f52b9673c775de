"""What the estimators of matrices share."""

from typing import Any, Self

import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from .._arrays import as_array, as_tensor, device_of


class StackEstimator(BaseEstimator):
    """Takes a three-dimensional X, and computes on ``self.device``."""

    device: Any
    p_: int

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags

    def _on_device(self, X: Any) -> Any:
        return as_array(X, "X") if self.device is None else as_tensor(X, "X").to(self.device)

    @property
    def n_features_in_(self) -> int:
        """The number of channels."""
        return self.p_

    def _store(self, model: Any) -> None:
        """Keep a model as plain attributes, which is the stored format."""
        for name, value in model._asdict().items():
            setattr(
                self, f"{name}_", value.numpy(force=True) if isinstance(value, Tensor) else value
            )

    def _stored(self, kind: Any, device: Any) -> Any:
        check_is_fitted(self)
        # A field that an older format lacks has the default that gives that format's outputs.
        stored = {f"{name}_": x for name, x in kind._field_defaults.items()} | vars(self)
        values = (stored[f"{name}_"] for name in kind._fields)
        return kind(*(torch.tensor(x, device=device) if hasattr(x, "shape") else x for x in values))

    def _model(self, kind: Any, X: Any) -> tuple[Any, Any]:
        X = self._on_device(X)
        return self._stored(kind, device_of(X)), X


class MatrixTransformer(TransformerMixin, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """A transformer whose output is a stack of matrices."""

    def set_output(self, *, transform: str | None = None) -> Self:
        """No frame can hold matrices, so they stay an array in a pipeline that asks for frames."""
        return self
