"""Time one of our calls beside its peers, and check that their answers agree."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

OTHER = "algorithms differ"


@dataclass
class Row:
    """``peers`` maps a name to a call. A name that starts with "floor" does less than we do.

    A looped peer runs on 1/``scale`` of the problems, and its time is multiplied by ``scale``.
    ``agree`` is the largest relative difference allowed between the answers, or else says why they
    cannot be compared. A peer that differs, or warns that it did not converge, does not count.
    """

    name: str
    ours: Callable
    peers: dict[str, Callable]
    target: float = 1.0
    scale: float = 1.0
    agree: float | str | None = None
    data: torch.Tensor | None = None
    # Compare each row's entries in sorted order, for answers that list them differently.
    sort: bool = False

    def __post_init__(self):
        if self.agree is None and not all(name.startswith("floor") for name in self.peers):
            raise ValueError(f"{self.name} must compare the answers, or say why it cannot.")


def timed(call):
    start = time.perf_counter()
    result = call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def best_times(calls, rounds=4, budget=0.08):
    """The least time of each call, its result, and the calls that warn of not converging.

    The calls take turns, so that a slow spell of the machine falls on all of them.
    """
    times, results, unconverged = {}, {}, set()
    for name, call in calls.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            times[name], results[name] = timed(call)
        if any("converge" in str(warning.message).lower() for warning in caught):
            unconverged.add(name)
    for _ in range(rounds):
        for name, call in calls.items():
            # Our first call may have compiled its kernels.
            if times[name] < 5 or name == "ours":
                time.sleep(0.12)  # Let the last library's threads stop spinning.
                repeats = int(np.clip(budget / times[name], 1 + (times[name] < 0.3), 200))
                times[name] = min(times[name], *(timed(call)[0] for _ in range(repeats)))
    return times, results, unconverged


def difference(ours, theirs):
    ours, theirs = (
        x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x)
        for x in (ours, theirs)
    )
    ours = ours[: len(theirs)] if ours.ndim else ours
    return float(np.linalg.norm(ours.ravel() - theirs.ravel()) / np.linalg.norm(theirs.ravel()))


def measure(row):
    read = {} if row.data is None else {"read": row.data.sum}
    times, results, unconverged = best_times({"ours": row.ours} | row.peers | read)
    ours = times.pop("ours")
    reads = ours / times.pop("read") if read else None
    if row.sort:
        results = {name: result.sort().values for name, result in results.items()}
    compared = isinstance(row.agree, float)
    gaps = {name: difference(results["ours"], results[name]) for name in times if compared}
    agreeing = [name for name in times if not compared or gaps[name] <= row.agree]
    fastest_first = sorted(agreeing, key=times.get)
    sound = next((x for x in fastest_first if x not in unconverged), None)
    peer = sound or min(times, key=times.get)
    return {
        "name": row.name,
        "ours": ours,
        "peer": peer,
        "ratio": times[peer] * row.scale / ours,
        "target": None if peer.startswith("floor") else row.target,
        "difference": format(gaps[peer], ".0e") if compared else row.agree or "",
        "agrees": sound is not None,
        "reads": reads,
    }


def with_backward(function, *inputs):
    """A call that runs forward and backward, and returns the forward result."""
    leaves = [x.detach().clone().requires_grad_() for x in inputs]

    def call():
        result = function(*leaves)
        real = torch.view_as_real(result) if result.is_complex() else result
        real.square().sum().backward()
        for leaf in leaves:
            leaf.grad = None
        return result

    return call


def short(dtype):
    return str(dtype).removeprefix("torch.")
