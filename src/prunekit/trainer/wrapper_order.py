"""How the wrappers of a LightningModule's methods nest (see `wrap_method`): the highest is outermost."""

# Around a step. The tracer and the wiring check see the user's step and no added loss.
WIRING_ORDER = -1
TRACE_ORDER = 0
LOSS_ORDER = 10

# Around `manual_backward`, where the loss travels inwards. Both end their pass before any loss is added.
TRACE_BACKWARD_ORDER = LOSS_ORDER + 1
WIRING_BACKWARD_ORDER = LOSS_ORDER + 2
