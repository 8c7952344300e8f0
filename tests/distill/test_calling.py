"""How the teacher is called, what taps take, and deliveries: in a plain loop, with the Distiller."""

import copy
import csv
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from prunekit import Delivery, DistillationCallback, Distiller, GroupFisherPruningCallback, PrunekitError, Tap, Term
from prunekit.losses import DKDLoss, FeatureMSE, KLDivergence
from tests.distill.support import Net, Plain, assert_clean, assert_same, fit, seeded


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(5, 6), nn.Dropout(), nn.Tanh())
        self.between, self.head = nn.Softsign(), nn.Linear(6, 3)
        self.noise, self.criterion = nn.Dropout(), nn.CrossEntropyLoss()

    def forward(self, x):
        return self.head(self.between(self.backbone(x)))


def observe(student, step, taps, batch, *, steps=2, **options):
    """What the loss of a term is given in the last step, for a student that has moved away from its copy."""
    pairs = []

    def spy(ours, theirs):
        pairs.append((ours, theirs))
        return (ours - theirs).sum()

    with Distiller(student, [Term(*taps, spy)], **options) as distiller:
        for parameter in student.parameters():
            parameter.data.add_(0.5)
        for _ in range(steps):
            pairs.clear()
            with distiller.watch(batch):
                step(student, batch)
            distiller.losses()
    assert_clean(student, distiller.teacher)
    return pairs


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: m(x),
        lambda m, x: m(x=x),
        lambda m, x: m.forward(x),
        lambda m, x: m.head(m.between(m.backbone(x))),
        lambda m, x: m.head(m.between(m.backbone.forward(x))),
        lambda m, x: m.head(m.between(m.backbone(x)).detach()),
        lambda m, x: m.criterion(m(x) * 2, torch.zeros(4).long()),
    ],
    ids=["call", "keyword", "forward", "chain", "chain-forward", "chain-detached", "criterion"],
)
@pytest.mark.parametrize("separate", [False, True], ids=["copy", "separate"])
def test_teacher_computes_its_own_features_from_the_students_input(step, separate):
    class Other(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(5, 3)

        def forward(self, x):
            return self.head(x)

    student, x = Parts(), torch.randn(4, 5)
    teacher = Other() if separate else None
    expected = copy.deepcopy(teacher or student).eval()(x)
    ((_, theirs),) = observe(student, step, ("head", "head"), x, teacher=teacher)
    torch.testing.assert_close(theirs, expected)


@pytest.mark.parametrize("call", [lambda m, x: m.net(x), lambda m, x: m(x), lambda m, x: m.forward(x)])
@pytest.mark.parametrize("teacher", ["copy", "network", "module"])
def test_each_entrance_to_a_lightning_module_trains_alike(call, teacher):
    class Entered(Plain):
        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(call(self, batch[0]), batch[1])

    module, expected = Entered(), Plain()
    teacher, path = {"copy": (None, "net.fc"), "network": (Plain().net, "fc"), "module": (Entered(), "net.fc")}[teacher]
    fit(module, DistillationCallback([Term("net.fc", path, KLDivergence())], teacher=teacher), max_epochs=1)
    by_hand = {"teacher": Plain().net, "teacher_forward": lambda net, batch: net(batch[0])}
    fit(expected, DistillationCallback([Term("net.fc", "fc", KLDivergence())], **by_hand), max_epochs=1)
    assert_same(module, expected)


@pytest.mark.parametrize("terms", [None, [Term("net.fc", "net.fc", KLDivergence())]], ids=["automatic", "given"])
def test_step_that_calls_its_layers_one_by_one_writes_each_row_once(terms):
    class Writing(Plain):
        def training_step(self, batch, batch_idx):
            features = self.net.body(self.net.stem(batch[0]).relu()).mean((2, 3))
            with Path("rows.csv").open("a") as file:
                csv.writer(file).writerow([self.global_step, *features[0].tolist()])
            return F.cross_entropy(self.net.fc(features), batch[1])

    logged = fit(Writing(norm=False), DistillationCallback(terms)).callback_metrics
    assert [row[0] for row in csv.reader(Path("rows.csv").read_text().split())] == list("01234567")
    assert logged["distill_net.fc"] > 0


@pytest.mark.parametrize(
    "pool",
    [lambda maps: maps.flatten(2).mean(2), lambda maps: maps.view(len(maps), maps.shape[1], -1).mean(2)],
    ids=["axes", "sizes"],
)
def test_code_between_calls_is_replayed_at_the_teachers_widths_beside_a_pruner(pool):
    def logits(net, x):
        return net.fc(pool(net.body(net.stem(x).relu())))

    class Glued(Plain):
        def training_step(self, batch, batch_idx):
            last[:] = batch[0], logits(self.net, batch[0])
            return F.cross_entropy(last[1], batch[1])

    module, last, term = Glued(norm=False), [], Term("net.fc", "net.fc", KLDivergence(), name="kd")
    pruner = GroupFisherPruningCallback(keep=0.6, interval=2, end_step=4, round_to=1)
    logged = fit(module, pruner, DistillationCallback([term])).callback_metrics
    assert pruner.done
    torch.testing.assert_close(logged["kd"], KLDivergence()(last[1], logits(Plain(norm=False).net, last[0])).detach())


def overwrite(model, x):
    fed = x.clone()
    model(fed)
    fed.zero_()


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: m(torch.lerp(x, x.flip(0), torch.rand(()))),
        lambda m, x: m(m.noise(x)),
        lambda m, x: m.head(m.backbone(m.noise(x))),
        lambda m, x: [m(x + torch.randn_like(x)) for _ in range(2)],
        overwrite,
    ],
    ids=["mixup", "augmenting-module", "augmented-chain", "two-views", "overwritten"],
)
def test_teacher_and_student_see_the_same_tensor(step):
    tap = Tap("backbone.0", input=True)
    pairs = observe(Parts(), step, (tap, tap), torch.randn(4, 5))
    assert pairs
    assert all(torch.equal(*pair) for pair in pairs)


def test_random_resize_in_the_step_reaches_a_separate_teacher():
    def step(model, x):
        model(F.interpolate(x, int(torch.randint(7, 20, ()))))

    tap = Tap("stem", input=True)
    teacher = nn.Sequential()
    teacher.stem = nn.Conv2d(3, 2, 1)
    ((ours, theirs),) = observe(Net(), step, (tap, tap), torch.randn(2, 3, 6, 6), teacher=teacher)
    assert torch.equal(ours, theirs)


def frozen_backbone(model, x):
    with torch.no_grad():
        features = model.backbone(x) * 2
    return model.head(features)


def written_in_part(model, x):
    features = model.backbone(x).clone()
    features[:, :2] = 0
    features[:, 4:].mul_(3)
    return model.head(features)


def collected(model, x):
    rows = torch.zeros(4, 6)
    for start in (0, 2):
        rows[start : start + 2] = model.backbone(x[start : start + 2])
    return model.head(rows)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


BETWEEN_CALLS = {
    "scaled": lambda m, x: m.head(m.backbone(x) * 2),
    "in place": lambda m, x: m.head(m.backbone(x).clone().mul_(2)),
    "frozen": frozen_backbone,
    "written in part": written_in_part,
    "collected": collected,
    "masked": lambda m, x: m.head((y := m.backbone(x)) * (y > 0.1)),
    "dropout": lambda m, x: m.head(F.dropout(m.backbone(x), 0.5, m.training)),
    "own weight": lambda m, x: m.head(m.backbone(x) + m.backbone[0].bias.view(1, -1)),
    "functional layer": lambda m, x: m.head(F.linear(x, m.backbone[0].weight).tanh()),
    "autograd function": lambda m, x: m.head(Reversed.apply(m.backbone(x))),
    "logged": lambda m, x: m.head(((y := m.backbone(x)), y.tolist())[0] + torch.ones(6) + x[:, :1]),
}


@pytest.mark.parametrize("name", BETWEEN_CALLS)
def test_code_between_calls_is_replayed_on_the_teacher_and_not_run_again(name):
    def step(model, x):
        runs.append(model)
        return BETWEEN_CALLS[name](model, x)

    student, x, runs = Parts(), torch.randn(4, 5), []
    expected = BETWEEN_CALLS[name](copy.deepcopy(student).eval(), x)
    ((_, theirs),) = observe(student, step, ("head", "head"), x, steps=3)
    torch.testing.assert_close(theirs, expected)
    assert runs == [student] * 3


def test_teacher_takes_the_rows_that_the_student_picked():
    def step(model, x):
        picked.append(model.backbone(x)[:, 0].argsort()[:2])
        model.head(model.backbone(x)[picked[-1]].relu())

    student, x, picked = Parts(), torch.randn(40, 5), []
    teacher = copy.deepcopy(student).eval()
    ((_, theirs),) = observe(student, step, ("head", "head"), x)
    torch.testing.assert_close(theirs, teacher.head(teacher.backbone(x)[picked[-1]].relu()))


def test_code_between_calls_that_starts_late_is_replayed_from_the_step_after():
    student, x, scales = Parts(), torch.randn(4, 5), iter([None, None, 2, 3])

    def step(model, x):
        features, scale = model.backbone(x), next(scales)
        model.head(features * scale if scale else features)

    teacher = copy.deepcopy(student).eval()
    ((_, theirs),) = observe(student, step, ("head", "head"), x, steps=4)
    torch.testing.assert_close(theirs, teacher.head(teacher.backbone(x) * 3))


def test_compiled_code_between_calls_is_replayed():
    student, x, step = Parts(), torch.randn(4, 5), BETWEEN_CALLS["scaled"]
    expected = step(copy.deepcopy(student).eval(), x)
    ((_, theirs),) = observe(student, torch.compile(step, backend="eager"), ("head", "head"), x, steps=3)
    torch.testing.assert_close(theirs, expected)


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: m.head(torch.from_numpy(m.backbone(x).detach().numpy() * 2).float()),
        lambda m, x: m.head(torch.tensor(m.backbone(x).tolist())),
    ],
    ids=["numpy", "list"],
)
def test_features_that_leave_torch_ask_for_teacher_forward_unless_no_tap_lies_behind_them(step):
    student, x = Parts(), torch.randn(4, 5)
    with pytest.raises(PrunekitError, match="teacher_forward"):
        observe(student, step, ("head", "head"), x)
    assert len(observe(student, step, ("backbone", "backbone"), x)) == 1
    expected = step(copy.deepcopy(student).eval(), x)
    ((_, theirs),) = observe(student, step, ("head", "head"), x, teacher_forward=step)
    torch.testing.assert_close(theirs, expected)


def test_second_network_on_other_data_is_in_doubt_only_if_it_is_tapped():
    def step(model, batch):
        model["first"](batch[0])
        model["second"](batch[1])

    student = nn.ModuleDict({name: nn.Linear(5, 3) for name in ("first", "second")})
    teacher, batch = nn.Linear(5, 3), torch.randn(2, 4, 5).unbind()
    ((_, theirs),) = observe(student, step, ("first", ""), batch, teacher=teacher)
    torch.testing.assert_close(theirs, teacher(batch[0]))
    with pytest.raises(PrunekitError, match=r"different data.*teacher_forward"):
        observe(student, step, ("second", ""), batch, teacher=teacher)


def test_teacher_that_takes_other_arguments_asks_for_teacher_forward():
    with pytest.raises(PrunekitError, match="teacher_forward"):
        observe(Parts(), Parts.__call__, ("head", ""), torch.randn(4, 5), teacher=nn.Bilinear(5, 5, 3))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_teacher_is_tapped_at_its_output():
    teacher, x = torch.jit.script(nn.Sequential(nn.Linear(5, 3))), torch.randn(4, 5)
    ((_, theirs),) = observe(Parts(), Parts.__call__, ("head", ""), x, teacher=teacher)
    torch.testing.assert_close(theirs, teacher(x))
    with pytest.raises(PrunekitError, match="TorchScript"):
        Distiller(Parts(), [Term("head", "0", FeatureMSE())], teacher=teacher)


def test_teacher_runs_no_further_than_its_last_tap_after_the_first_step():
    class Counting(nn.Identity):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    teacher, x = nn.Sequential(nn.Linear(5, 3), Counting()), torch.randn(4, 5)
    ((_, theirs),) = observe(Parts(), Parts.__call__, ("head", "0"), x, teacher=teacher, steps=4)
    assert teacher[1].calls == 1
    torch.testing.assert_close(theirs, teacher[0](x))


Scores = namedtuple("Scores", ["first", "second"])


class Levels(nn.Module):
    class Neck(nn.Linear):
        def forward(self, x, offset):
            y = super().forward(x) + offset
            return {"low": y, "high": Scores(2 * y, 3 * y), "count": torch.tensor(2)}

    def __init__(self):
        super().__init__()
        self.neck, self.head = self.Neck(5, 5), nn.Linear(5, 2)

    def forward(self, x):
        levels = self.neck(x, -x)
        return [self.head(level).relu_() for level in (levels["low"], *levels["high"])]


@pytest.mark.parametrize(
    ("tap", "expected"),
    [
        (Tap("neck"), lambda x, y, head: [y, 2 * y, 3 * y]),
        (Tap("neck", key="low"), lambda x, y, head: [y]),
        (Tap("neck", key=["high", -1]), lambda x, y, head: [3 * y]),
        (Tap("neck", key=("high", "first")), lambda x, y, head: [2 * y]),
        (Tap("neck", input=True), lambda x, y, head: [x, -x]),
        (Tap("neck", input=True, key=1), lambda x, y, head: [-x]),
        (Tap("neck", input=True, key="offset"), lambda x, y, head: [-x]),
        (Tap("head"), lambda x, y, head: [head(y), head(2 * y), head(3 * y)]),
        (Tap("head", call=1), lambda x, y, head: [head(2 * y)]),
        (Tap("head", input=True, call=-1), lambda x, y, head: [3 * y]),
        (Tap("", key=0), lambda x, y, head: [head(y).relu()]),
    ],
    ids=lambda value: None if callable(value) else str(value),
)
def test_tap_takes_the_named_values_before_anything_overwrites_them(tap, expected):
    student, x = Levels(), torch.randn(4, 5)
    teacher = copy.deepcopy(student)
    pairs = observe(student, Levels.__call__, (tap, tap), x)
    for side, model in enumerate([student, teacher]):
        torch.testing.assert_close([pair[side] for pair in pairs], expected(x, model.neck(x, -x)["low"], model.head))


class TwoStage(nn.Module):
    class Head(nn.Linear):
        def forward(self, x, proposals):
            proposals["boxes"][0].mul_(2)
            proposals["notes"].append("seen")
            return super().forward(x) + proposals["boxes"][0] * len(proposals["notes"])

    class Proposer(nn.Linear):
        def forward(self, x):
            return {"boxes": [super().forward(x)], "notes": []}

    def __init__(self):
        super().__init__()
        self.rpn, self.head = self.Proposer(5, 3), self.Head(5, 3)

    def forward(self, x):
        return self.head(x, self.rpn(x))


@pytest.mark.parametrize("source", ["teacher", "student"])
@pytest.mark.parametrize(
    "place",
    ["rpn", Tap("head", input=True, key="proposals"), Tap("head", input=True)],
    ids=lambda value: None if callable(value) else str(value),
)
def test_delivery_is_a_copy_that_its_receiver_may_change_in_place(source, place):
    student, teacher, x = TwoStage(), TwoStage(), torch.randn(4, 5)
    options = {"teacher": teacher, "deliveries": [Delivery(place, place, source)]}
    ((ours, theirs),) = observe(student, TwoStage.__call__, ("head", "head"), x, **options)
    giver = teacher if source == "teacher" else student
    torch.testing.assert_close(ours, student.head(x, giver.rpn(x)))
    torch.testing.assert_close(theirs, teacher.head(x, giver.rpn(x)))


def test_delivery_that_is_not_ready_in_time_is_an_error():
    deliveries = [Delivery("rpn", "rpn"), Delivery("head", "head", "student")]
    with pytest.raises(PrunekitError, match="give before it receives"):
        observe(TwoStage(), TwoStage.__call__, ("head", "head"), torch.randn(4, 5), deliveries=deliveries)


@pytest.mark.parametrize(
    ("pack", "loss_args"),
    [
        (lambda x, y: (x, y), None),
        (lambda x, y: {"image": x, "label": y, "index": y * 0}, None),
        (lambda x, y: (x, y * 0, y), lambda batch: {"labels": batch[2]}),
    ],
)
def test_dkd_gets_its_labels_from_the_batch(pack, loss_args):
    student, teacher, x, y = nn.Linear(5, 3), nn.Linear(5, 3), torch.randn(4, 5), torch.tensor([0, 2, 1, 2])
    with Distiller(student, [Term("", "", DKDLoss(), name="dkd", loss_args=loss_args)], teacher=teacher) as distiller:
        with distiller.watch(pack(x, y)):
            logits = student(x)
        torch.testing.assert_close(distiller.losses()["dkd"], DKDLoss()(logits, teacher(x), y))
        with distiller.watch((x, y, y, y)):
            student(x)
        if loss_args is None:
            with pytest.raises(PrunekitError, match="loss_args"):
                distiller.losses()


def test_losses_needs_a_watched_step():
    with pytest.raises(PrunekitError, match="watch"):
        Distiller(seeded(0, Parts), [Term("head", "head", FeatureMSE())]).losses()
