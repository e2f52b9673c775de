"""What the peers need to run beside the current torch and scikit-learn."""

import importlib
from types import SimpleNamespace

import pyriemann.clustering
import torch

# geoopt's matrix functions ask for TorchScript when first called, and torch 2.16 has none.
vars(torch.jit).setdefault("script", lambda function: function)
geoopt = importlib.import_module("geoopt")
# pyriemann compares versions as text, and so takes scikit-learn 1.10 for older than 1.3.
pyriemann.clustering.sklearn = SimpleNamespace(__version__="1.9")


def one_start_kmeans(count):
    """Each of pyriemann's default ten starts takes about a minute on an image."""
    return pyriemann.clustering.Kmeans(count, n_init=1, random_state=0)
