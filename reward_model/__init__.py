"""The reward ensemble: features, fitting, choosing queries and metrics."""
