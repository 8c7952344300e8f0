"""Whether a budget in time holds, and how long it takes to measure."""
