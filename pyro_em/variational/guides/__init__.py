"""q for a model of plain rows: the automatic guide is in `amortized`, and `proposals` readies it or a user's own."""
