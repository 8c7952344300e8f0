"""What a pruner knows of the training loop around it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from prunekit.pruning.calibration import Calibration
from prunekit.utils.ranks import Ranks


@dataclass
class Run:
    """The defaults describe a plain loop in one process. A callback fills them in from its Trainer.

    Attributes:
        total_steps: The optimizer step at which the run ends, if that is known.
        is_trial: Whether the run only tries the code out, so that a schedule should fit into it, however short.
        may_scale_loss: Whether a GradScaler may be at work, whose first steps overflow.
        progress: Whether this process shows progress bars.
        calibrate: Reads calibration samples from the loop's own data, given `samples=` or `batches=`.
    """

    first_step: int = 0
    total_steps: int | None = None
    ranks: Ranks = field(default_factory=Ranks)
    is_trial: bool = False
    may_scale_loss: bool = True
    progress: bool = False
    calibrate: Callable[..., Calibration] | None = None
