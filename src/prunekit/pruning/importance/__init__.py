"""Scores that say which units a model needs least."""
