"""The vector registers of the processor that Numba compiles for."""

import functools
from typing import NamedTuple


class Registers(NamedTuple):
    bytes: int
    number: int


@functools.cache
def registers() -> Registers:
    from llvmlite.binding import get_host_cpu_features
    from numba import config

    chosen = config.CPU_FEATURES  # type: ignore[attr-defined]
    features = (get_host_cpu_features().flatten() if chosen is None else chosen).split(",")
    if "+avx512f" in features:
        return Registers(64, 32)
    if "+avx" in features:
        return Registers(32, 16)
    return Registers(16, 16 if "+sse2" in features or chosen is not None else 32)
