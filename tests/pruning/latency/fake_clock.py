"""A made-up machine, whose clock moves by a formula for each op."""

import math

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from prunekit.cost import timing
from prunekit.pruning.latency import bench, onnx_runtime, torch_runtime
from prunekit.pruning.latency.torch_runtime import TorchRunner


class FakeClock(TorchDispatchMode):
    """Attributes:
    step: Convolutions work on blocks of this many channels.
    launch: What every op takes, in multiply-adds.
    elementwise: What a norm or an activation takes for each element.
    unprofiled: Given the model, the multiply-adds that a whole run takes between its ops.
    jitter: Each run is slower by a random share of up to this.
    """

    def __init__(self):
        super().__init__()
        self.step, self.launch, self.elementwise, self.jitter = 1, 500, 20, 0.0
        self.unprofiled = lambda model: 0
        self.now, self.runs, self.threads, self.batches = 0.0, 0, set(), set()
        self._random, self._pace = np.random.default_rng(0), 1e-6

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        name, work = function.overloadpacket.__name__, 0
        if name == "convolution":
            outputs, inputs, *kernel = args[1].shape
            blocks = math.ceil(outputs / self.step) * math.ceil(inputs / self.step) * self.step**2
            work = blocks * math.prod(kernel) * output[:, 0].numel()
            self.batches.add(len(output))
        elif name in ("addmm", "mm", "bmm"):
            work = output.numel() * args[-1].shape[-2]
        elif name in ("relu", "relu_", "native_batch_norm", "gelu"):
            work = self.elementwise * args[0].numel()
        elif name == "sort":
            work = 1000 * args[0].numel()
        self.now += (work + self.launch) * self._pace
        return output

    def run(self, model, call):
        self.runs += 1
        self.threads.add(torch.get_num_threads())
        self._pace = 1e-6 * (1 + self.jitter * self._random.random())
        with self:
            call()
        self.now += self.unprofiled(model) * self._pace

    def seconds(self, model, *inputs):
        """The true time of a model, whatever the pruner believes."""
        start = self.now
        with torch.no_grad():
            self.run(model.eval(), lambda: model(*inputs))
        return self.now - start

    def install(self, monkeypatch):
        monkeypatch.setattr(bench, "_SECONDS", 0)  # the fewest rounds will do
        monkeypatch.setattr(torch_runtime, "PROFILED_RUNS", 1)
        threads = [1]  # real ones would spin on the other test worker's core
        monkeypatch.setattr(torch, "set_num_threads", threads.append)
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
        in_torch, timed_ops = TorchRunner.__call__, onnx_runtime._timed_ops

        def by_size(events, nodes):
            for event in events:
                shapes = [shape for output in event["args"].get("output_type_shape", ()) for shape in output.values()]
                event["dur"] = sum(map(math.prod, shapes))
            return timed_ops(events, nodes)

        monkeypatch.setattr(timing, "clock", lambda device: self.now)
        for runner in (TorchRunner, onnx_runtime.OnnxRunner):
            monkeypatch.setattr(runner, "__call__", lambda own: self.run(own.model, lambda: in_torch(own)))
        monkeypatch.setattr(onnx_runtime, "_timed_ops", by_size)
        return self
