from collections import OrderedDict
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import prunekit
from prunekit.cost.timing import time_in_turns
from prunekit.program import Program
from prunekit.report import compare, table
from prunekit.report.numbers import short
from prunekit.report.page import page
from prunekit.report.record import Frozen, Point
from prunekit.surgery import with_dense_shapes
from prunekit.utils.model_copies import working_copy
from tests.oracles import randomized, torch_macs

HOSTILE = "\"'></td></svg><script>alert(1)</script><img src=x onerror=alert(1)>{{ 7*7 }}&amp;细胞"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def report_with(name):
    net = nn.Sequential(OrderedDict([(name, nn.Linear(4, 32)), ("last", nn.Linear(32, 2))]))
    prunekit.prune(net, torch.zeros(1, 4), keep=0.25)
    report = compare(net, Program.of(torch.zeros(1, 4)))
    report.model, report.frozen, report.pruned.metrics = name, [Frozen(name, 2, name)], {name: 0.5}
    report.timeline = [Point(0, 1.0), Point(5, 0.25, {name: 0.4}), Point(10, 0.25, {name: 0.5})]
    return report


def test_names_stay_text_and_the_page_needs_no_other_file():
    hostile, harmless = Parsed(page(report_with(HOSTILE))), Parsed(page(report_with("name")))
    assert [(tag, [*keys]) for tag, keys in hostile.tags] == [(tag, [*keys]) for tag, keys in harmless.tags]
    assert hostile.texts.count(HOSTILE) == harmless.texts.count("name") == 7
    assert not [tag for tag, attributes in hostile.tags if tag == "script" or {"src", "href"} & set(attributes)]


def test_control_characters_reach_neither_the_terminal_nor_the_page():
    report = report_with("a\x1b[2J\ud800b")
    assert all("a\\x1b[2J\\ud800b" in text and "\x1b" not in text for text in (table(report), page(report)))


def test_the_charts_draw_the_figures():
    tags = Parsed(page(report_with("name"))).tags
    assert [a["style"] for _, a in tags if a.get("class") == "kept"] == ["width: 25.00%", "width: 100.00%"]
    cost = next(attributes["points"] for tag, attributes in tags if tag == "polyline")
    (x0, y0), (x1, y1), (x2, y2), *_, (x3, _) = (map(float, point.split(",")) for point in cost.split())
    zero = max(float(attributes["y1"]) for tag, attributes in tags if tag == "line")
    assert (x1, y1) == (x2, y0)
    assert ((x1 - x0) / (x3 - x0), (zero - y2) / (zero - y0)) == pytest.approx((0.5, 0.25))


def test_the_dense_form_of_a_twice_pruned_grouped_model():
    layers = nn.Conv2d(3, 32, 1), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 3, groups=8), nn.GroupNorm(8, 32)
    net, x = (
        randomized(nn.Sequential(*layers, nn.ConvTranspose2d(32, 16, 2), nn.Conv2d(16, 2, 1))),
        torch.rand(1, 3, 5, 5),
    )
    macs, size = torch_macs(net, x), sum(tensor.nbytes for tensor in net.state_dict().values())
    for _ in range(2):
        prunekit.prune(net, x, keep=0.6, round_to=1)
    report = compare(net, Program.of(x))
    assert (report.dense.macs, report.dense.weight_bytes, report.pruned.macs) == (macs, size, torch_macs(net, x))
    torch.testing.assert_close(with_dense_shapes(working_copy(net))(x), net.eval()(x))


def test_numbers_are_shortened():
    assert [short(n) for n in (0, 9408, 25_557_032, 4_089_184_256)] == ["0", "9,408", "25.56 M", "4.089 G"]


def test_runs_take_turns_in_alternating_order():
    order = []
    seconds = time_in_turns(
        {name: lambda name=name: order.append(name) for name in "ab"}, torch.device("cpu"), rounds=2
    )
    assert ("".join(order), len(seconds["a"])) == ("abbaabba", 2)
