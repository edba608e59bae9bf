"""Ready runs, shipped with the package."""
