"""Callbacks that make a trained vision model smaller and faster."""
