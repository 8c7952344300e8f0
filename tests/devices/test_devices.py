"""What differs on an accelerator, shown on a CPU by stand-ins: generators, the placing of inputs, and TF32."""

import pytest
import torch
from torch import nn

import prunekit
from prunekit.program import Program, Result, Step
from prunekit.pruning.importance import checked_scores
from prunekit.utils.isolation import exact_float32
from prunekit.utils.nested import tensors_in
from prunekit.utils.ops import OpMode
from tests.modules import Residual, dataset

X = dataset(8).tensors[0]


def pretend_to_have(monkeypatch, kind, count):
    """Give torch's module for `kind` these many generators, which really are the CPU's. Returns them."""
    generators, backend = [torch.Generator().manual_seed(7 + index) for index in range(count)], getattr(torch, kind)

    def at(device):
        return generators[device if isinstance(device, int) else torch.device(device).index or 0]

    functions = {
        "device_count": lambda: count,
        "get_rng_state": lambda device=0: at(device).get_state(),
        "set_rng_state": lambda state, device=0: at(device).set_state(state),
        "manual_seed": generators[0].manual_seed,
        "manual_seed_all": lambda seed: [generator.manual_seed(seed) for generator in generators],
        "current_device": lambda: 0,
        "is_initialized": lambda: True,
        **({"is_available": lambda: True} if kind == "mps" else {}),
    }
    for name, function in functions.items():
        if hasattr(backend, name):
            monkeypatch.setattr(backend, name, function)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device(kind))
    return generators


@pytest.mark.parametrize(("kind", "count"), [("cuda", 2), ("mps", 1)])
def test_model_that_samples_on_any_device_is_prunable_and_its_generator_is_put_back(monkeypatch, kind, count):
    generator = pretend_to_have(monkeypatch, kind, count)[-1]

    class Noisy(Residual):
        def forward(self, x):
            return super().forward(x + torch.randn(x.shape, generator=generator))

    before = generator.get_state()
    frozen = [group.name for group in prunekit.trace(Noisy(), X).groups if group.frozen_because]
    assert frozen == ["fc"]
    assert torch.equal(generator.get_state(), before)


def test_tracing_a_model_on_the_cpu_does_not_start_cuda(monkeypatch):
    pretend_to_have(monkeypatch, "cuda", 2)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda *_: pytest.fail("reading a state starts CUDA"))
    assert len(prunekit.trace(Residual(), X).groups) == 4


class Devices(nn.Linear):
    """On the meta device, which stands for an accelerator. It returns its inputs."""

    def __init__(self):
        super().__init__(1, 1, device="meta")

    def forward(self, *inputs):
        return inputs


LENGTHS, ON_DEVICE, FIRST = torch.tensor([3, 2]), X.to("meta"), Result(0, (0,))


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        pytest.param([(ON_DEVICE, LENGTHS)], ["meta", "cpu"], id="as given"),
        pytest.param([(ON_DEVICE,), (FIRST, LENGTHS)], ["meta", "cpu"], id="beside an earlier result"),
        pytest.param([(X, LENGTHS)], ["meta", "meta"], id="an example that was never moved"),
        pytest.param([(X,), (FIRST, ON_DEVICE)], ["meta", "meta"], id="that example, ahead of recorded steps"),
        pytest.param([(X,), (FIRST, X)], ["meta", "meta"], id="recorded on the CPU"),
    ],
)
def test_inputs_given_on_the_cpu_beside_others_on_the_device_stay_there(calls, expected):
    program = Program(tuple(Step("", inputs) for inputs in calls))
    assert [tensor.device.type for tensor in program.run(Devices())] == expected


class WithoutFloat64(OpMode):
    """As on MPS, which every tensor stands for until `cpu()` has made it."""

    def __init__(self):
        super().__init__()
        self.on_host = []

    def run_op(self, function, name, args, kwargs):
        output, inputs = function(*args, **kwargs), tensors_in((args, kwargs))
        if name == "cpu":
            output = output.clone()
        if name == "cpu" or (inputs and all(any(x is y for y in self.on_host) for x in inputs)):
            self.on_host += tensors_in(output)
        elif any(tensor.dtype == torch.float64 for tensor in tensors_in(output)):
            raise TypeError(f"{name} made float64 on the device")
        return output


@pytest.mark.parametrize("margin", [3, 30], ids=["unsure", "saturated"])
def test_automatic_terms_need_no_float64_on_the_device(margin):
    net, x, y = nn.Sequential(nn.Linear(4, 4, bias=False)), torch.eye(4), torch.arange(4)
    net[0].weight.data = margin * torch.eye(4)
    with WithoutFloat64(), prunekit.Distiller(net) as distiller:
        for _ in range(2):
            with distiller.watch():
                loss = 7 * nn.functional.cross_entropy(net(x), y)
            distiller.losses(loss)
    assert distiller.terms[0].weight == pytest.approx(7, rel=0.01)


def test_a_users_importance_is_read_without_float64_on_the_device():
    net = Residual()
    analysis = prunekit.trace(net, X)
    with WithoutFloat64():
        scores = checked_scores(lambda _, analysis: torch.ones(len(analysis.alive)), net, analysis)
    assert (scores == 1).all()


def precisions():
    backends = torch.backends
    return [each.fp32_precision for each in (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul)]


@pytest.fixture
def _default_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True


@pytest.mark.usefixtures("_default_precision")
@pytest.mark.filterwarnings("ignore:.*TF32")
@pytest.mark.parametrize("flags", ["older", "newer", "default"])
def test_exact_float32_turns_every_shortcut_off_and_back_on(flags):
    if flags == "older":
        torch.set_float32_matmul_precision("medium")
    elif flags == "newer":
        torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.rnn.fp32_precision = "tf32", "ieee"
    before = precisions()
    with exact_float32():
        assert set(precisions()) <= {"ieee", "none"}
        if flags != "newer":  # code that reads the older flags goes on working
            assert (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()) == (False, "highest")
    assert precisions() == before
    if flags == "older":
        assert torch.get_float32_matmul_precision() == "medium"


@pytest.mark.usefixtures("_default_precision")
@pytest.mark.filterwarnings("ignore:.*TF32")
def test_rehearsal_runs_without_tf32():
    class RoundsUnderTF32(Residual):
        """A GPU's rounding differs with the widths."""

        def forward(self, x):
            return super().forward(x) * (1 + 1e-3 * self.fc.in_features * ("tf32" in precisions()))

    torch.set_float32_matmul_precision("high")
    assert [group.name for group in prunekit.trace(RoundsUnderTF32(), X).groups if group.frozen_because] == ["fc"]
    assert precisions()[:2] == ["tf32", "tf32"]
