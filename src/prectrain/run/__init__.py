"""Whole runs: the loop, evaluation, the data position and callbacks."""
