"""Steps that connect the same layers in different ways."""

import copy
import random

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from pytorch_lightning.callbacks import ModelCheckpoint, ModelPruning
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

import prunekit
from prunekit.analysis.wiring import OpLog
from prunekit.errors import WiringError
from tests.modules import Classifier, Residual, dataset, fit, loader
from tests.oracles import leftovers, zeroed_twin

pytestmark = pytest.mark.filterwarnings("ignore:.*(before the budget|over 90%|never used)")

X, Y = dataset(8).tensors

# Each takes the network and its first feature map, and returns what the classifier reads.
WIRINGS = {
    "plain": lambda net, x: net.c(net.b(x).relu()),
    "skip": lambda net, x: net.c(net.b(x).relu() + x),
    "long skip": lambda net, x: net.c(net.b(x).relu()) + x,
    "dropped": lambda net, x: net.c(x),
    "gate": lambda net, x: net.c(net.b(x) * x.mean((2, 3), keepdim=True).sigmoid()),
    "twice": lambda net, x: net.c(net.b(net.b(x).relu())),
    "flipped": lambda net, x: net.c(net.b(x).flip(1)),
    "shuffled": lambda net, x: net.c(net.b(x).unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)),
    "written": lambda net, x: net.c(_written(net.b(x), x)),
    "mirrored": lambda net, x: net.c(net.b(x.flip(3)).tanh()),
    "doubled": lambda net, x: net.c(F.max_pool2d(net.b(x) + net.b(x * 2), 2)),
}
HARMLESS = ("plain", "mirrored", "doubled")


def _written(target, source):
    target = target.clone()
    target[:1] = source[:1]
    return target


class Rewired(nn.Module):
    def __init__(self, norm=False):
        super().__init__()
        self.a, self.b, self.c = (
            nn.Sequential(nn.Conv2d(inputs, 16, 3, padding=1), *[nn.BatchNorm2d(16)] * norm) for inputs in (3, 16, 16)
        )
        self.fc, self.wiring = nn.Linear(16, 4), "plain"

    def forward(self, x):
        return self.fc(WIRINGS[self.wiring](self, self.a(x).relu()).relu().mean((2, 3)))


class Scheduled(Classifier):
    def __init__(self, schedule, lr=0, net=None):
        super().__init__(net or Rewired(), lr=lr)
        self.schedule, self.used = schedule, []

    def choose(self, *_):
        self.net.wiring = self.schedule(self)
        self.used.append(self.net.wiring)

    on_train_batch_start = on_validation_batch_start = choose


def fisher(**options):
    return prunekit.GroupFisherPruningCallback(**{"interval": 4, "end_step": 8, "round_to": 1, **options})


def lasso(**options):
    return prunekit.LassoPruningCallback(keep=0.5, samples=16, round_to=1, **options)


def assert_twin_on(wirings, module, dense):
    twin = zeroed_twin(dense, prunekit.Plan.of(module.net))
    for module.net.wiring in set(wirings):
        twin.wiring = module.net.wiring
        torch.testing.assert_close(module.net(X), twin(X), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("start_step", [0, 3])
@pytest.mark.parametrize("name", WIRINGS)
def test_wiring_of_the_odd_steps_is_merged_before_the_first_cut(name, start_step):
    module = Scheduled(lambda self: name if self.global_step % 2 else "plain")
    dense = copy.deepcopy(module.net)
    fit(module, callback := fisher(keep=0.7, start_step=start_step), max_steps=12)
    assert callback.done
    assert_twin_on([name, "plain"], module, dense)
    assert not leftovers(module)


@pytest.mark.parametrize("pruner", [fisher, lasso])
@pytest.mark.parametrize("name", sorted(WIRINGS.keys() - HARMLESS))
def test_wiring_that_starts_after_the_cuts_stops_the_run_before_it_is_trained_on(name, pruner):
    module, states = Scheduled(lambda self: name if self.current_epoch == 2 else "plain", lr=0.05), []
    module.on_train_batch_end = lambda *_: states.append(copy.deepcopy(module.state_dict()))
    with pytest.raises(WiringError, match=r"(?s)At step 8.*test_wiring\.py:\d+.*start_step.*exclude="):
        fit(module, pruner(), max_epochs=4)
    torch.testing.assert_close(module.state_dict(), states[7], atol=0, rtol=0)
    assert leftovers(module) == [("", "on_train_batch_end")]


@pytest.mark.parametrize("name", HARMLESS)
def test_late_wiring_that_the_cuts_are_right_for_goes_on(name):
    module = Scheduled(lambda self: name if self.current_epoch >= 2 else "plain")
    dense = copy.deepcopy(module.net)
    assert fit(module, fisher(), max_epochs=4).global_step == 16
    assert_twin_on([name], module, dense)


def test_late_wiring_freezes_groups_that_have_lost_nothing_yet():
    net = Rewired()
    with torch.no_grad():
        net.fc.weight[:, :6] = 0  # so the first event takes these channels alone
    module = Scheduled(lambda self: "skip" if self.global_step >= 3 else "plain", net=net)
    dense, callback = copy.deepcopy(net), fisher(keep=0.7, interval=2, end_step=12)
    fit(module, callback, max_steps=14)
    assert callback.done
    assert (net.a[0].out_channels, net.b[0].out_channels) == (16, 16)
    assert "first taken after the trace (test_wiring.py" in callback.analysis.groups[0].frozen_because
    assert_twin_on(["skip", "plain"], module, dense)


def test_wiring_in_validation_and_in_frozen_layers_is_noticed():
    module = Scheduled(lambda self: "skip" if self.trainer.validating and self.current_epoch == 2 else "plain")
    for layer in (module.net.a, module.net.b):
        layer.requires_grad_(False)
    with pytest.raises(WiringError, match="validation_step"):
        fit(module, lasso(), val=loader(), max_epochs=4)


def test_last_good_state_is_saved_and_statistics_behind_the_new_op_are_put_back(tmp_path):
    module = Scheduled(lambda self: "skip" if self.global_step == 5 else "plain", lr=0.05, net=Rewired(norm=True))
    states = []
    module.on_train_batch_end = lambda *_: states.append(copy.deepcopy(module.net.c.state_dict()))
    with pytest.raises(WiringError, match=r"last good state is in .*before-new-wiring\.ckpt"):
        fit(module, lasso(), ModelCheckpoint(tmp_path), max_epochs=4)
    saved = prunekit.load_pruned(Classifier(Rewired(norm=True)), tmp_path / "before-new-wiring.ckpt")
    torch.testing.assert_close(saved.net.c.state_dict(), states[-1], atol=0, rtol=0)


def test_wiring_that_starts_with_a_resumed_run_is_noticed():
    fit(Scheduled(lambda self: "plain"), fisher(), max_epochs=2).save_checkpoint("cut.ckpt")
    with pytest.raises(WiringError, match="At step 8"):
        fit(Scheduled(lambda self: "skip"), fisher(), ckpt_path="cut.ckpt", max_epochs=3)


def test_wiring_of_a_compiled_network_is_noticed():
    module = Scheduled(lambda self: "skip" if self.global_step == 3 else "plain")
    module.net.compile(backend="eager")
    with pytest.raises(WiringError, match="At step 3"):
        fit(module, lasso(), max_steps=5)


def test_features_that_are_only_logged_now_and_then_do_not_stop_the_run():
    class Logging(Classifier):
        def training_step(self, batch, batch_idx):
            features = self.net.a(batch[0]).relu()
            if self.global_step == 10:
                self.log("largest", features.flatten().topk(3).values[0])
            return F.cross_entropy(self.net.fc(self.net.c(self.net.b(features)).mean((2, 3))), batch[1])

    assert fit(Logging(Rewired()), fisher(), max_steps=12).global_step == 12


def test_error_of_the_users_own_is_not_taken_for_a_wiring():
    class Faulty(Classifier):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]), batch[1][: 8 - (self.global_step == 10)])

    with pytest.raises(ValueError, match="batch_size"):
        fit(Faulty(), fisher(), max_steps=12)


def test_lightnings_unstructured_pruning_beside_a_pruner_is_no_new_wiring():
    module = Classifier(Residual(norm=True))
    sparsifier = ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)
    assert fit(module, lasso(), sparsifier, max_epochs=3).global_step == 12
    values = torch.cat([parameter.flatten() for parameter in module.parameters()])
    assert module.net.a[0].out_channels < 24
    assert (values == 0).float().mean().item() == pytest.approx(1 - 0.8**3, abs=0.01)


@pytest.mark.parametrize(
    "rename",
    [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), nn.utils.parametrizations.weight_norm],
    ids=["mask", "weight norm"],
)
def test_weights_that_are_computed_from_a_late_step_on_are_still_checked(rename):
    def rename_all():
        if module.current_epoch == 0:
            for block in (module.net.a, module.net.b, module.net.c):
                rename(block[0])

    module = Scheduled(lambda self: "skip" if self.global_step == 9 else "plain")
    module.on_train_epoch_end = rename_all
    with pytest.raises(WiringError, match="At step 9"):
        fit(module, lasso(), max_epochs=3)


class Flip(nn.Module):
    def forward(self, x):
        return x.flip(1)


@pytest.mark.parametrize(
    "change",
    [
        lambda stack: stack[0].register_forward_hook(lambda layer, args, output: output.flip(1)),
        lambda stack: stack.append(Flip()),
        lambda stack: vars(stack[1]).update(forward=Flip().forward),
        lambda stack: vars(stack).update(forward=lambda x: stack[0](x).flip(1)),
    ],
    ids=["hook", "new layer", "own forward", "the stack's own forward"],
)
def test_change_inside_a_sequential_that_has_long_run_unwatched_is_noticed(change):
    def schedule(self):
        if self.global_step == 6:
            change(self.net.b)
        return "plain"

    with pytest.raises(WiringError, match="At step 6"):
        fit(Scheduled(schedule, net=Rewired(norm=True)), lasso(), max_epochs=2)


def test_repeated_step_needs_no_signatures_at_any_size_and_a_new_one_gets_all():
    def logged(log, images):
        with log.logging() as step:
            net(images)
        known.update(step.signatures())
        return [(entry.name, entry.signature, [value.shape for value in entry.outputs]) for entry in step.entries]

    net, known = Rewired(norm=True), set()
    log = OpLog(net, None, known, lambda: None)
    assert logged(log, X) == logged(log, X) != []
    assert logged(log, X) == logged(log, X[:3, :, :5]) == []
    for net.wiring, images in (("long skip", X), ("skip", X[:2])):
        assert logged(log, images) == logged(OpLog(net, None, known, lambda: None), images)


def test_check_adds_no_tensor_op():
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.names.append(str(function))
            return function(*args, **(kwargs or {}))

    def ops_of_a_late_step(*callbacks):
        module, ops = Classifier(), Ops()
        ops.names = []
        module.on_train_batch_start = lambda *_: ops.__enter__() if module.global_step == 10 else None
        module.on_train_batch_end = lambda *_: ops.__exit__(None, None, None) if module.global_step == 11 else None
        fit(module, *callbacks, max_steps=12)
        return ops.names

    assert ops_of_a_late_step(fisher()) == ops_of_a_late_step() != []


def random_run(seed):
    """A fit whose wiring changes by step, by epoch, at random or by mode. Returns whether it ran to its end."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    usual, *others = draw.sample(sorted(WIRINGS), draw.randint(2, 3))
    period, start, chance = draw.randint(2, 7), draw.randint(1, 3), draw.uniform(0.05, 0.6)
    is_other = draw.choice(
        [
            lambda self: self.global_step % period == period - 1,
            lambda self: self.current_epoch >= start,
            lambda self: draw.random() < chance,
            lambda self: not self.training,
        ]
    )
    module = Scheduled(lambda self: draw.choice(others) if is_other(self) else usual)
    dense = copy.deepcopy(module.net)
    pruner = fisher(keep=draw.uniform(0.7, 0.9), interval=draw.randint(1, 4), start_step=draw.randint(0, 3))
    try:
        fit(module, pruner, val=loader(samples=8), max_epochs=4, num_sanity_val_steps=draw.randint(0, 1))
    except (WiringError, prunekit.errors.BudgetError) as error:
        assert isinstance(error, prunekit.errors.BudgetError) or module.used[-1] not in module.used[:1]  # noqa: PT017
        assert_twin_on(module.used[:-1], module, dense)
        return False
    assert pruner.done
    assert_twin_on(module.used, module, dense)
    return True


def test_random_wirings_end_equal_to_the_twin_or_with_the_error():
    assert {random_run(seed) for seed in range(12)} == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize("hundred", range(10))
def test_a_thousand_random_wirings(hundred):
    assert {random_run(100 * hundred + seed) for seed in range(100)} == {True, False}


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.fc = nn.Conv2d(3, 16, 2, 2), nn.GRU(16, 16, batch_first=True), nn.Linear(16, 4)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 4, 32, batch_first=True) for _ in range(3))

    def forward(self, x):
        x = self.embed(x).flatten(2).transpose(1, 2)
        for layer in self.layers:
            x = x if self.training and self.drops and torch.rand(()) < 0.4 else layer(x)
        return self.fc(self.rnn(x)[0][:, -1])

    drops = False


def vit(name, **options):
    return timm.create_model(name, img_size=16, num_classes=4, drop_path_rate=0.2, **options)


NETWORKS = {
    "sequences": Sequences,
    "vit": lambda: vit("vit_tiny_patch16_224", patch_size=8, embed_dim=32, num_heads=4, depth=2),
    "swin": lambda: vit("swin_tiny_patch4_window7_224", embed_dim=16, depths=(2, 1), num_heads=(2, 4), window_size=2),
    "shufflenet": lambda: torchvision.models.ShuffleNetV2([2, 1, 1], [8, 16, 16, 16, 16], num_classes=4),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_validation_a_last_small_batch_and_dropped_layers_raise_no_false_alarm(name):
    module, data = Classifier(NETWORKS[name](), lr=1e-3), loader(6, samples=14, size=16)
    module.on_train_epoch_end = lambda: setattr(module.net, "drops", True)
    callback = fisher(keep=0.4, interval=1, end_step=2)
    assert fit(module, callback, data=data, val=data, max_epochs=3, num_sanity_val_steps=0).global_step == 9
    assert callback.done
    assert not [group for group in callback.analysis.groups if "after the trace" in (group.frozen_because or "")]


def zeroed(features, channels):
    features = features.clone()
    features[:, :channels] = 0
    return features


@pytest.mark.parametrize(
    "op",
    [
        lambda features, x, late: features.roll(1, 1 if late else 3),
        lambda features, x, late: zeroed(features, 12 if late else 1),
        lambda features, x, late: features * ((x if late else features) > 0),
    ],
    ids=["axis", "bound", "mask"],
)
def test_late_change_in_the_arguments_of_a_known_op_is_noticed(op, monkeypatch):
    for late in (False, True):
        monkeypatch.setitem(WIRINGS, late, lambda net, x, late=late: net.c(op(net.b(x), x, late)))
    with pytest.raises(WiringError, match="At step 2"):
        fit(Scheduled(lambda self: self.global_step == 2), lasso(), max_steps=3)


def test_run_resumed_before_its_first_cut_merges_wirings_as_the_unbroken_one_does(tmp_path):
    def run(*more, **options):
        torch.manual_seed(0)
        module = Scheduled(lambda self: {1: "long skip", 5: "skip"}.get(self.global_step, "plain"), lr=0.05)
        fit(module, fisher(start_step=6, interval=2), *more, max_epochs=2, **options)
        return module.state_dict()

    whole = run(ModelCheckpoint(tmp_path, "{step}", save_top_k=-1))
    torch.testing.assert_close(run(ckpt_path=tmp_path / "step=4.ckpt"), whole)
