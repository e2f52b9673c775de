"""A structure says which scatters are allowed, and how to move among them."""

from .dense import Dense

__all__ = ["Dense"]
