"""Time one of our calls beside its peers, and check that their answers agree."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch


@dataclass
class Row:
    """``peers`` maps a name to a call. A name that starts with "floor" does less than we do.

    A looped peer runs on 1/``scale`` of the problems, and its time is multiplied by ``scale``.
    ``agree`` is the largest relative difference allowed between the answers; None compares none.
    """

    name: str
    ours: Callable
    peers: dict[str, Callable]
    target: float = 1.0
    scale: float = 1.0
    agree: float | None = None
    data: torch.Tensor | None = None


def timed(call):
    start = time.perf_counter()
    result = call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def best_times(calls, rounds=4, budget=0.08):
    """The least time of each call, and its result.

    The calls take turns, so that a slow spell of the machine falls on all of them.
    """
    times, results = {}, {}
    for name, call in calls.items():
        times[name], results[name] = timed(call)
    for _ in range(rounds):
        for name, call in calls.items():
            if times[name] < 5:
                time.sleep(0.12)  # Let the last library's threads stop spinning.
                repeats = int(np.clip(budget / times[name], 1 + (times[name] < 0.3), 200))
                times[name] = min(times[name], *(timed(call)[0] for _ in range(repeats)))
    return times, results


def difference(ours, theirs):
    ours, theirs = (
        x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x)
        for x in (ours, theirs)
    )
    ours = ours[: len(theirs)] if ours.ndim else ours
    return float(np.linalg.norm(ours.ravel() - theirs.ravel()) / np.linalg.norm(theirs.ravel()))


def measure(row):
    read = {} if row.data is None else {"read": row.data.sum}
    times, results = best_times({"ours": row.ours} | row.peers | read)
    ours = times.pop("ours")
    reads = ours / times.pop("read") if read else None
    peer = min(times, key=times.get)
    gap = None if row.agree is None else difference(results["ours"], results[peer])
    return {
        "name": row.name,
        "ours": ours,
        "peer": peer,
        "ratio": times[peer] * row.scale / ours,
        "target": None if peer.startswith("floor") else row.target,
        "difference": gap,
        "agrees": gap is None or gap <= row.agree,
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
