"""One module for each example, with a ``run(data, output)``."""
