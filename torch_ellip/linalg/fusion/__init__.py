"""Run a formula on a batch of small matrices as one kernel, forward and backward.

The formula is torch code, and is the definition. On the CPU it is traced once, with ``Symbol``s for
its tensors, into a program. What the program declines goes to the torch code.
"""

from .calls import decline, fused
from .rows import fused_rows

__all__ = ["decline", "fused", "fused_rows"]
