"""Averages over the posterior: the observations' means, and the terms of the bound."""
