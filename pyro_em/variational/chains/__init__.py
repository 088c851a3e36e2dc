"""q for latents that are tied together: exact in `summed`, and amortized in `continuous`. `choice` picks one."""
