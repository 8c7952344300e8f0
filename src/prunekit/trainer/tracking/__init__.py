"""Keeping the groups true to what the module's steps really run."""
