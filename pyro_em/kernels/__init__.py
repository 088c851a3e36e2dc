"""Numba loops: arrays in, arrays out, with no knowledge of models."""

from .design import Design, Pass

__all__ = ["Design", "Pass"]
