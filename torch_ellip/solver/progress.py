"""An optional progress bar."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(shown: bool, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar. Showing it needs the ``progress`` extra."""
    if not shown:
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=unit) as bar:
        yield bar.update
