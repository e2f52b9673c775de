"""The memory that Python and compiled code share.

Kernels compute on *lanes*: eight float64 numbers, as one vector register. The lanes hold eight
problems, or else eight samples of one problem, whose own values then fill all eight alike.

A complex p×p matrix is held as the real matrix of size 2p that acts on interleaved real and
imaginary parts, so one compiled version serves every dtype.
"""

import ctypes
from ctypes import c_double, c_int64
from typing import Any

WIDTH = 8
LANE_BYTES = 8 * WIDTH
# Products work on TILE×TILE lanes at once, so rows and columns are padded to multiples of it.
TILE = 4

# What a product may skip, and how it treats what is there already.
LOWER_OUT, LOWER_LEFT, LOWER_RIGHT, UPPER_LEFT, UPPER_RIGHT, ADD, SUBTRACT = (
    2**k for k in range(7)
)

# Where the location comes from.
KNOWN, MEAN, FREE = range(3)
# What a sweep over the samples is for.
LOCATE, START, STEP, EMIT = range(4)
# The sums that a sweep keeps beside the scatter and the pull.
MASS, PULL_MASS, PULL_SQUARE, POWER, FAULTS, LOGDET, FIRST_UNKNOWN = range(7)
TALLIES = 8
# How many numbers the adjoint keeps for each sample: always, and for two unknowns.
TERMS = {"terms": 6, "unknown_terms": 4}
# The columns of ``Job.parameters`` and ``Job.report``.
PARAMETERS = ("n", "shrinkage", "first", "second", "third")
REPORT = (
    *("iterations", "residual", "n", "nu", "scale_variance"),
    *("scale_coordinate", "n_coordinate", "nu_coordinate", "mean_logdet"),
)

StoredLanes = c_double * WIDTH


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Strided(ctypes.Structure):
    """A caller's array, with the bytes from one index to the next. Address 0 is no array."""

    _fields_ = _fields(c_int64, "address single complex problem sample row column")


class StoredGrid(ctypes.Structure):
    """A matrix of lanes, with the lanes from one row or column to the next."""

    _fields_ = _fields(c_int64, "address row column")


class Job(ctypes.Structure):
    """One launch. Only the two counters change while it runs."""

    _fields_ = [
        *_fields(c_int64, "next_task next_slot"),
        ("own_cache_line", StoredLanes),
        # The plan: tasks, the threads' ``Work``s, and sizes. ``size`` is c·p. A group is the
        # samples that fill the lanes once, and a tile is ``tile`` groups.
        *_fields(c_int64, "start stop shared parts grain slots works work_bytes"),
        *_fields(c_int64, "problems count p c size matrices entries"),
        *_fields(c_int64, "together groups padded_groups tile resident"),
        # The rest is the entry's, and begins with compiled pieces, by address.
        *_fields(c_int64, "begin sweep weigh advance"),
        *_fields(c_int64, "start_fit step_fit finish_fit solve_scale refine add_inverse"),
        # ``outer`` makes matrices of vectors, by their outer products.
        *_fields(c_int64, "kind fixes_scale locates shrinks outer adjoint"),
        *_fields(c_int64, "checks estimates_n estimates_nu unknowns max_iter"),
        *_fields(c_double, "tolerance rounding largest_condition least_variance largest_variance"),
        *_fields(c_double, "least_tails most_tails"),
        *_fields(Strided, "data sample_weight parameters given_whitener given_location"),
        *_fields(Strided, "report scatter location whitener weights forms plain_forms"),
        *_fields(Strided, "slopes pulls pull_slopes unknown_terms form_gradient"),
        *_fields(Strided, "gradient weight_gradient pull_gradient"),
    ]


# ``Work``'s grids, by shape.
SQUARES = "whitener sum residual previous factor spare multiplier target gram"
COLUMNS = "location pull shift previous_shift scales multiplier_shift target_shift mean_pull"
COLUMNS += " plain_pull plain_shift"
PACKED = "coefficients packed_sum"
TILES = "centred whitened weighted"
PER_GROUP = "tile_forms tile_traces tile_weights tile_pulls"
SHORT = "tallies numbers given cotangents links reaches changes previous_changes"
# These grow with the samples, so threads that share a problem share them too.
PER_SAMPLE = "samples forms plain_forms shares terms unknown_terms"


class Work(ctypes.Structure):
    """One thread's memory, and the state of the problems that it is solving."""

    _fields_ = [
        *_fields(StoredLanes, "n d shrinkage first second third"),
        *_fields(StoredLanes, "largest_share mean_logdet mean_precision"),
        *_fields(StoredLanes, "going iterations error best stalls length flatness"),
        *_fields(StoredLanes, "log_freedom log_tails offset decrement"),
        *_fields(StoredLanes, "stretch slope drift scale_variance scale_coordinate"),
        *_fields(StoredLanes, "unit reach target_size boost normalizer pull_mass pull_size"),
        *_fields(StoredLanes, "multiplier_mean shrinkage_gradient logdet_gradient"),
        *_fields(c_int64, "block phase steps loaded skewed"),
        *_fields(StoredGrid, " ".join([SQUARES, COLUMNS, PACKED, TILES])),
        *_fields(StoredGrid, " ".join([PER_GROUP, SHORT, PER_SAMPLE])),
    ]


# A program's steps act on entries in one of these ways. A comparison gives 0 or 1.
PLUS, MINUS, TIMES, OVER, MEAN_OF, HALF_GAP, MAXIMUM, MINIMUM, BELOW, NOT_ABOVE = range(10)
SELECT, MULTIPLY_ADD, ABSOLUTE, ROOT, LOG, EXP, EXPM1, RAISED = range(10, 18)
MOST_ARRAYS = 64

# A grid in a thread's arena: its first lane, and the lanes from one row or column to the next.
Placed = c_int64 * 3


class Step(ctypes.Structure):
    """One step of a program: a piece, by address, and what it works on."""

    _fields_ = [
        *_fields(c_int64, "piece rows columns depth form option table"),
        *_fields(Placed, "out spare a b c d"),
    ]


class Run(ctypes.Structure):
    """A program's launch on a batch of two axes. A block is a register's worth of the inner."""

    _fields_ = [
        *_fields(c_int64, "next_task next_slot declined"),
        ("own_cache_line", StoredLanes),
        *_fields(c_int64, "start stop grain slots arenas arena_bytes"),
        # Each thread takes the steps before ``repeated`` once, and the rest for each block.
        *_fields(c_int64, "steps repeated end inner blocks_to_a_row"),
        # A table of each array's bytes from one outer, and one inner, index to the next.
        *_fields(c_int64, "strides"),
        ("addresses", c_int64 * MOST_ARRAYS),
    ]
