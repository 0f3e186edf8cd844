"""Checkpoint files and their format."""
