"""What can be asked of a fit. The modules here describe its data; each package is one kind of question."""
