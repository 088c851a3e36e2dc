"""New data from a fit: samples and forecasts."""
