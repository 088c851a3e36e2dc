"""One fit, from its set-up and its start to its outcome. Start at `run`."""
