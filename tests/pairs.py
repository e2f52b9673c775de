"""Of a test's grid of parameters, a few cases in which every two values still meet."""

import itertools
from collections import defaultdict


def pairs_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    # Arrays cannot be hashed, and the cases share the very objects.
    values = [(name, id(value)) for name, value in parameters.items()]
    return {(), *itertools.combinations_with_replacement(values, 2)}


def covering(cases):
    pairs = {case: pairs_of(case) for case in cases}
    unmet = set().union(*pairs.values())
    while unmet:
        best = max(pairs, key=lambda case: len(pairs[case] & unmet))
        unmet -= pairs.pop(best)
        yield best


def pairwise(items):
    """In their own order."""
    grids = defaultdict(list)
    for item in items:
        grids[item.nodeid.partition("[")[0]].append(item)
    kept = {case for cases in grids.values() for case in covering(cases)}
    return [item for item in items if item in kept]
