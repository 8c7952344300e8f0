"""How the wrappers of a LightningModule's steps nest (see `wrap_method`): the highest is outermost."""

# The tracer sees the user's step and no added loss.
TRACE_ORDER = 0
LOSS_ORDER = 10
WIRING_ORDER = -1
