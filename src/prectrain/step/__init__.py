"""One training step: the engine, and how it runs the user's code."""
