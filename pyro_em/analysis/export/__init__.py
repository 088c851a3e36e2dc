"""A fit as ArviZ takes it."""
