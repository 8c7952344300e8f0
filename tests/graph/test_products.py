"""Messages over a graph's nodes, two towers, tables of relative positions, and hidden states that are returned."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import prunekit
from tests.graph.attention_models import HEAD_SIZE, Fused, Transformer
from tests.graph.test_attention import X, cut, heads_of
from tests.oracles import assert_equals_twin, randomized, torch_macs, zeroed_twin

NODES = 30


def adjacency(edges):
    return torch.zeros(NODES, NODES).index_put((edges[1], edges[0]), torch.ones(()), accumulate=True)


def wide(index, x):
    return index[:, None].expand(-1, x.shape[1])


SUMS = {
    "index_add": lambda x, edges: torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]),
    "index_add_": lambda x, edges: x.new_zeros(x.shape).index_add_(0, edges[1], x.index_select(0, edges[0])),
    "scatter_add": lambda x, edges: torch.zeros(x.shape).scatter_add(0, wide(edges[1], x), x[edges[0]]),
    "gather, then a mean": lambda x, edges: x.new_zeros(x.shape).scatter_reduce_(
        0, edges[1].view(-1, 1).expand_as(x[edges[0]]), x.gather(0, wide(edges[0], x)), "mean", include_self=False
    ),
    "a dense matrix": lambda x, edges: adjacency(edges) @ x,
    "a sparse matrix": lambda x, edges: torch.sparse.mm(adjacency(edges).to_sparse(), x),
}


class GraphNet(nn.Module):
    """A convolution over the graph, and then a GraphSAGE layer."""

    def __init__(self, gather):
        super().__init__()
        self.gather, self.first, self.last = gather, nn.Linear(6, 32), nn.Linear(24, 3)
        self.own, self.neighbours = nn.Linear(32, 24), nn.Linear(32, 24)

    def forward(self, x, edges):
        x = self.gather(self.first(x), edges).relu()
        return self.last((self.own(x) + self.neighbours(self.gather(x, edges))).relu())


def graph():
    return torch.randn(NODES, 6), torch.randint(NODES, (2, 70))


@pytest.mark.parametrize("how", SUMS)
def test_channels_pass_through_a_sum_over_neighbours(how):
    model, inputs = GraphNet(SUMS[how]), graph()
    dense = copy.deepcopy(model)
    plan = prunekit.prune(model, inputs, keep=0.5, round_to=1)
    assert model.first.out_features < 32
    assert 0.4 < prunekit.count(model, inputs).flops / prunekit.count(dense, inputs).flops <= 0.5
    torch.testing.assert_close(model(*inputs), zeroed_twin(dense, plan)(*inputs))


def test_a_graph_network_is_refitted():
    model, graphs = GraphNet(SUMS["index_add"]), [graph() for _ in range(17)]
    dense, data = copy.deepcopy(model), [{"x": x, "edges": edges} for x, edges in graphs[1:]]
    plan = prunekit.prune(model, graphs[0], keep=0.5, round_to=1, data=data)
    refitted, bare = (F.mse_loss(net(*graphs[0]), dense(*graphs[0])) for net in (model, zeroed_twin(dense, plan)))
    assert refitted < bare / 2


def test_an_index_that_differs_between_channels_freezes_them():
    index = torch.randint(NODES, (NODES, 32))
    model = GraphNet(lambda x, edges: torch.zeros_like(x).scatter_add(0, index, x))
    assert prunekit.trace(model, graph()).groups[0].frozen_because


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.document = (nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 8)) for _ in range(2))

    def forward(self, queries, documents):
        q, d = F.normalize(self.query(queries)), F.normalize(self.document(documents))
        return (q @ d.T).softmax(1), (d @ q.T).softmax(1)


def test_two_towers_have_plain_groups():
    model, inputs = TwoTowers(), (torch.randn(5, 6), torch.randn(5, 6))
    assert not any(group.is_embedding or group.heads for group in prunekit.trace(model, inputs).groups)
    dense, plan = copy.deepcopy(model), prunekit.prune(model, inputs, keep=0.6)
    torch.testing.assert_close(model(*inputs), zeroed_twin(dense, plan)(*inputs))


class TableByEinsum(Fused):
    """As SAM has it, with the heads in the batch."""

    def __init__(self, width, heads):
        super().__init__(width, heads)
        self.table = nn.Parameter(torch.randn(31, HEAD_SIZE))

    def positions(self, q):
        return torch.einsum("bic,ijc->bij", q, self.table[torch.arange(16)[:, None] - torch.arange(16) + 15])

    def forward(self, x):
        q, k, v = self.split(x).flatten(1, 2)
        return self.merge(((q @ k.mT + self.positions(q)).softmax(-1) @ v).unflatten(0, (len(x), -1)))


class TableByMatmul(TableByEinsum):
    def positions(self, q):
        return (q @ self.table.T)[..., :16]


@pytest.mark.parametrize("attention", [TableByEinsum, TableByMatmul])
def test_heads_go_whose_queries_meet_a_table_of_positions(attention):
    model = randomized(Transformer(attention))
    dense, analysis = copy.deepcopy(model), prunekit.trace(model, X)
    first, second = heads_of(analysis)
    assert first.frozen_because is second.frozen_because is None
    assert_equals_twin(model, dense, cut(model, analysis, [(first, [1]), (second, [0, 1, 3])]), X)
    assert analysis.share("flops") == pytest.approx(torch_macs(model, X) / torch_macs(dense, X))
    prunekit.prune(dense, X, keep=0.5, data=[torch.randn(32, 3, 12, 20)])
    assert dense(X).isfinite().all()


class WithStates(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 16), nn.Linear(16, 64), nn.Linear(64, 2)

    def forward(self, x):
        states = self.first(x).relu()
        return {"logits": self.head(self.second(states).relu()), "states": states}


def test_one_line_names_the_outputs_that_keep_a_group_whole(caplog):
    x = torch.randn(2, 4)
    with caplog.at_level(logging.INFO, "prunekit"):
        prunekit.prune(WithStates(), x, keep=0.5)
        (line,) = caplog.messages
        assert "ignore_outputs=['states']" in line
        prunekit.prune(model := WithStates(), x, keep=0.2, ignore_outputs=["states"])
    assert caplog.messages == [line]
    assert model.first.out_features < 16
