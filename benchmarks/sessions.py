"""onnxruntime sessions that are timed in turns."""

from pathlib import Path

import onnxruntime
import torch


def timed_session(model: str | Path | bytes, provider: str = "CPUExecutionProvider") -> onnxruntime.InferenceSession:
    """With as many threads as torch has."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # An idle session's threads would spin through the next one's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, providers=[provider])
