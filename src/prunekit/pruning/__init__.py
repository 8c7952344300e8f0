"""The pruners: they decide which units go, and run in any PyTorch loop."""
