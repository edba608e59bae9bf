"""The production code held against exact tabular answers."""
