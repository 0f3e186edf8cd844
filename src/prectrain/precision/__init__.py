"""Policies and what carries them out. Nothing here knows of the Trainer."""
