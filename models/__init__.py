"""Ready-made model/guide pairs in plain Pyro. Each module has a `model` and a `guide` that take the same arguments.

They get no private fast path: copy one and change it, and it fits as fast.
"""
