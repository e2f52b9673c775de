"""Between the callers' arrays, in any layout and precision, and grids of lanes."""

from ..records import LANE_BYTES, WIDTH, Job, Strided, Work
from .algebra import mirror
from .lanes import Lanes, counting_from, inline, jit, lane_sum, splat, where
from .memory import (
    Grid,
    corner,
    every,
    gather_double,
    gather_doubles,
    gather_single,
    gather_singles,
    prefetch,
    scatter_double,
    scatter_doubles,
    scatter_single,
    scatter_singles,
)

_SHORT_STREAM = 1024


@inline
def place_of(job: Job, array: Strided, block: int, group: int) -> tuple[int, int, int]:
    """The first lane's address, the step to the next lane's, and the last lane that is real."""
    problem = block * job.together
    sample = min(group * (WIDTH // job.together), job.count - 1)
    address = array.address + problem * array.problem + sample * array.sample
    if job.together > 1:
        return address, array.problem, min(job.problems - problem, WIDTH) - 1
    return address, array.sample, min(job.count - sample, WIDTH) - 1


@inline
def gather(array: Strided, address: int, step: int, last: int) -> Lanes:
    if array.single:
        return gather_single(address, step, last)
    return gather_double(address, step, last)


@inline
def scatter(array: Strided, address: int, step: int, last: int, x: Lanes) -> None:
    if array.single:
        scatter_single(address, step, last, x)
    else:
        scatter_double(address, step, last, x)


@jit
def read(
    job: Job, array: Strided, block: int, group: int, into: Grid, rows: int, columns: int
) -> None:
    """A group's ``rows`` × ``columns`` real numbers. No rows stands for a packed lower triangle,
    whose rows are read in whole runs, each writing over the excess of the one before.

    An array with no axis of samples gives each problem's own values.
    """
    address, step, last = place_of(job, array, block, group)
    single, pairs, column = array.single, array.complex, array.column
    part = 4 if single else 8
    # The hardware does not foresee eight short streams, so each asks for its next group.
    ahead = WIDTH * step if (rows if rows else job.p) * columns <= _SHORT_STREAM else 0
    runs = (columns - WIDTH + 1) * (column == part << pairs)
    for i in range(rows if rows else job.p):
        length, j = columns if rows else job.c * i + 1, 0
        while j < min(length, runs):
            if ahead:
                prefetch(address + j * part + ahead, step)
            if single:
                gather_singles(address + j * part, step, last, corner(into, 0, j))
            else:
                gather_doubles(address + j * part, step, last, corner(into, 0, j))
            j += WIDTH
        if ahead and j < length:
            prefetch(address + j * part + ahead, step)
        for k in range(j, length):
            place = address + (k >> pairs) * column + (k & pairs) * part
            into[k] = gather(array, place, step, last)
        into = corner(into, 1, 0) if rows else corner(into, 0, length)
        address += array.row


@jit
def write(
    job: Job, array: Strided, block: int, group: int, source: Grid, rows: int, columns: int
) -> None:
    """The reverse of ``read``. It does nothing for an absent array, or a group of padding."""
    address, step, last = place_of(job, array, block, group)
    single, pairs, column = array.single, array.complex, array.column
    part = 4 if single else 8
    whole = columns - columns % WIDTH if column == part << pairs else 0
    for i in range(rows if array.address and group < job.groups else 0):
        for j in range(0, whole, WIDTH):
            if single:
                scatter_singles(address + j * part, step, last, corner(source, i, j))
            else:
                scatter_doubles(address + j * part, step, last, corner(source, i, j))
        for j in range(whole, columns):
            place = address + (j >> pairs) * column + (j & pairs) * part
            scatter(array, place, step, last, source[i, j])
        address += array.row


@inline
def read_number(job: Job, array: Strided, block: int, group: int) -> Lanes:
    """One real number for each sample; 0 from an absent array."""
    if not array.address:
        return splat(0.0)
    address, step, last = place_of(job, array, block, group)
    return gather(array, address, step, last)


@inline
def write_number(job: Job, array: Strided, block: int, group: int, x: Lanes) -> None:
    if array.address and group < job.groups:
        address, step, last = place_of(job, array, block, group)
        scatter(array, address, step, last, x)


@jit
def complete_rows(job: Job, x: Grid) -> None:
    """Fill in the real form of a complex matrix from its even rows."""
    for i in range(0, job.size if job.c == 2 else 0, 2):
        for j in range(0, job.size, 2):
            x[i + 1, j], x[i + 1, j + 1] = -x[i, j + 1], x[i, j]


@jit
def make_hermitian(job: Job, x: Grid) -> None:
    """Fill in an exactly Hermitian matrix from the lower part of its even rows.

    Rounding leads a real form away from being one, and a congruence would amplify the difference.
    """
    for i in range(0, job.size if job.c == 2 else 0, 2):
        x[i, i + 1] = 0.0
        for j in range(0, i + 1, 2):
            x[i + 1, j], x[i + 1, j + 1] = -x[i, j + 1], x[i, j]
    mirror(x, job.size)


@jit
def conjugate_rows(job: Job, x: Grid) -> None:
    """Turn the even rows of a real form into a complex matrix's interleaved rows, or back."""
    for i in range(0, job.size if job.c == 2 else 0, 2):
        for j in range(1, job.size, 2):
            x[i, j] = -x[i, j]


@jit
def read_matrix(job: Job, array: Strided, block: int, into: Grid) -> None:
    read(job, array, block, 0, every(into, job.c), job.p, job.size)
    conjugate_rows(job, into)
    complete_rows(job, into)


@jit
def write_matrix(job: Job, array: Strided, block: int, source: Grid) -> None:
    """This spoils ``source``."""
    conjugate_rows(job, source)
    write(job, array, block, 0, every(source, job.c), job.p, job.size)


@inline
def is_real(job: Job, group: int) -> Lanes:
    """1 for the lanes of a group that hold a sample, and 0 for padding."""
    index = splat(group) if job.together > 1 else counting_from(group * WIDTH)
    return where(index < job.count, 1.0, 0.0)


@inline
def share_of(job: Job, work: Work, group: int) -> Lanes:
    return (
        work.shares[group]
        if job.sample_weight.address
        else is_real(job, group) * work.largest_share
    )


@inline
def over_samples(job: Job, x: Lanes) -> Lanes:
    """Finish a sum over the samples."""
    return x if job.together > 1 else lane_sum(x)


@jit
def drain(job: Job, sums: Grid, into: Grid, count: int) -> None:
    """Total a row of sums over the threads and lanes that share a problem, and clear it."""
    for j in range(count):
        total = splat(0.0)
        for part in range(job.parts):
            own = j + part * (job.work_bytes // LANE_BYTES)
            total += sums[own]
            sums[own] = 0.0
        into[j] = over_samples(job, total)
