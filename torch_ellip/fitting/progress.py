"""An optional progress bar. Showing it needs the ``progress`` extra."""

import contextlib
from collections.abc import Iterator

from ..kernels.launch import SILENT, Listeners

_HIDDEN = contextlib.nullcontext(SILENT)


@contextlib.contextmanager
def _bar(total: int, unit: str) -> Iterator[Listeners]:
    from tqdm import tqdm

    # One large problem has no known end, so its bar counts the blocks that it reads.
    alone = total == 1
    with tqdm(total=None if alone else total, unit="block" if alone else unit) as bar:
        yield Listeners(bar.update, bar.update if alone else SILENT.read)


def progress_of(
    total: int, shown: bool, unit: str = "problem"
) -> contextlib.AbstractContextManager[Listeners]:
    return _bar(total, unit) if shown else _HIDDEN
