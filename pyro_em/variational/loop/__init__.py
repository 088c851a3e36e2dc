"""The SVI loop: `ascent` has the schedule, `trainer` takes a step, and `objective` gives its gradient."""
