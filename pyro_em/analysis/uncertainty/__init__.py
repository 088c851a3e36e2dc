"""How sure an estimate is: standard errors, draws around it, and the test of a likelihood ratio."""
