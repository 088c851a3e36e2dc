"""What a fitted guide says about data. Start at `approximation`."""
