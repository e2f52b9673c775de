"""The types of arguments that users pass."""

import numpy.typing
import torch
import torch.distributed

# A tensor, or anything that NumPy takes for an array, such as a list or a pandas frame.
type ArrayLike = torch.Tensor | numpy.typing.ArrayLike
type Device = torch.device | str | int | None
type Group = torch.distributed.ProcessGroup | None
