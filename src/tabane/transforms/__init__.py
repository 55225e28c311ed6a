"""Functions from Programs to Programs: batching, differentiation and simplification."""
