"""Training recipes for the weights that ship with the package."""
