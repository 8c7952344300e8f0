"""The graph's edges, branches, inputs and outputs, against what can be read off each model's code."""

import io

import torch
import torchvision
from torch import nn

import prunekit
from prunekit.analysis.state import from_state, to_state
from prunekit.graph.structure import Edges, describe
from prunekit.program import Program
from prunekit.utils.isolation import isolated


def structure(model, example):
    with isolated():
        return describe(model.eval(), Program.of(example))


def test_a_resnet_s_edges_and_branches():
    found = structure(torchvision.models.resnet18(), torch.zeros(1, 3, 32, 32))
    stream = ["conv1", "layer1.0.conv2", "layer1.1.conv2"]
    assert found.edges["layer2.0.conv1"] == Edges(stream, 1, False, None, "layer2.0.bn1", "relu")
    assert found.edges["layer2.0.conv2"].shortcut == ["layer2.0.downsample.0"]
    assert found.edges["layer2.0.downsample.0"] == Edges(stream, 1, False, None, "layer2.0.downsample.1", None)
    assert found.upstream(["layer1.0.conv2"]) == {"conv1", "layer1.0.conv1", "layer1.0.conv2"}

    assert [branch.is_identity for branch in found.branches] == [True, True, *[False, True] * 3]
    second, third = found.branches[1:3]
    assert (second.added_in, second.starts_at, second.is_closed) == ("layer1.1", stream[:2], True)
    assert second.modules == [f"layer1.1.{name}" for name in ("conv1", "bn1", "conv2", "bn2")]
    assert (third.layers, third.shortcut) == (["layer2.0.conv1", "layer2.0.conv2"], ["layer2.0.downsample.0"])
    assert [(out.layers, out.kind, out.shape) for out in found.outputs] == [(["fc"], "logits", [1, 1000])]


def test_both_halves_of_a_transformer_block_are_branches_before_or_behind_their_norms():
    for norm_first in (False, True):
        block = nn.TransformerEncoderLayer(8, 2, 16, norm_first=norm_first)
        found = structure(block, torch.zeros(5, 3, 8))
        attention, mlp = found.branches
        assert attention.modules == [*["norm1"] * norm_first, "self_attn", "dropout1"]
        assert mlp.layers == ["linear1", "linear2"]
        assert all(branch.is_closed and branch.is_identity for branch in found.branches)
        assert [(out.address, out.kind, out.channel_axis) for out in found.outputs] == [((), "tokens", 2)]
        assert found.inputs[0].batch_axis == 1


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9)

    def forward(self, ids, attention_mask):
        x = self.embed(ids) * attention_mask[..., None]
        mixed = self.mix(x)
        return {"logits": self.head(x + mixed), "past_key_values": [mixed]}


def test_inputs_a_cache_and_a_branch_that_is_also_returned():
    model, ids = Text(), torch.zeros(2, 5, dtype=torch.long)
    program = Program.of({"ids": ids, "attention_mask": torch.ones(2, 5)})
    found = describe(model, program)
    assert [out.kind for out in found.returned] == ["tokens", "cache"]
    assert [out.layers for out in found.outputs] == [["head"]]
    assert not found.branches[0].is_closed
    assert [(x.address, x.batch_axis, x.is_mask) for x in found.inputs] == [
        (("ids",), 0, False),
        (("attention_mask",), 0, True),
    ]


def test_a_write_into_a_view_is_an_edge_and_picked_rows_are_routed():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = nn.Linear(4, 4), nn.Linear(8, 4), nn.Linear(4, 2)

        def forward(self, x):
            joined = x.new_zeros(len(x), 8)
            joined[:, :4].copy_(self.a(x))
            return self.c(x[self.b(joined).sum(1).argsort()])

    found = structure(Net(), torch.zeros(3, 4))
    edges = found.edges
    assert [head.layers for head in found.heads] == [["b"], ["c"]]
    assert (edges["b"].sources, edges["b"].is_routed, edges["c"].is_routed) == (["a"], False, True)


def test_the_trace_holds_the_structure_and_a_checkpoint_keeps_it():
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2))
    analysis = prunekit.trace(model, torch.zeros(1, 4))
    assert [group.is_exact for group in analysis.groups[:2]] == [False, True]
    assert analysis.graph.structure.edges["2"].activation == "gelu"
    torch.save(to_state(analysis.storable()), file := io.BytesIO())
    file.seek(0)
    assert from_state(torch.load(file, weights_only=True)).graph.structure == analysis.graph.structure
