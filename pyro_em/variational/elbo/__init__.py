"""The ELBO of a model and a guide: `pair` runs them, `scoring` names their terms, and `terms` adds those up."""
