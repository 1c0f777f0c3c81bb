"""The recipe that trains the bundled model. Run `python -m recipes.bundled --help`."""
