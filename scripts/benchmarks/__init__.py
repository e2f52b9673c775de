"""Each module has a ``rows(device)`` that yields comparisons with a peer."""
