"""geoopt's matrix functions ask for TorchScript when first called, and torch 2.16 has none."""

import importlib

import torch

vars(torch.jit).setdefault("script", lambda function: function)
geoopt = importlib.import_module("geoopt")
