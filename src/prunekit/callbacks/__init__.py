"""The Lightning callbacks: thin adapters that say when things happen."""
