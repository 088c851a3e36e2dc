"""Run a step's kernels again without the Python that called them. Start at `capture`."""
