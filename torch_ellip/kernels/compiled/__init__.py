"""The source that Numba compiles. Nothing here runs as Python, except ``pieces``."""
