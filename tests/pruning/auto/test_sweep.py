import copy

import pytest
import torch

import prunekit
from prunekit.errors import BudgetError, ConfigError
from tests.graph import attention_models
from tests.modules import Residual
from tests.oracles import leftovers, randomized
from tests.pruning.lasso.support import assert_same_weights, merely_cut

pytestmark = pytest.mark.filterwarnings("ignore:Some groups have lost")
X = torch.randn(64, 3, 6, 6, generator=torch.Generator().manual_seed(1))


def test_each_model_is_what_a_cut_of_its_own_gives_and_the_data_is_read_once():
    dense = randomized(Residual()).eval()
    before = copy.deepcopy(dense)
    found = prunekit.sweep(dense, X[:1], iter(X.split(32)), keeps=(0.3, 0.6), round_to=2)
    assert_same_weights(dense, before, 0)
    assert not leftovers(dense)
    for keep, each in zip((0.3, 0.6), found, strict=True):
        pruner = prunekit.AutoPruner(alone := copy.deepcopy(dense), X[:1], keep=keep, round_to=2)
        plan, cost = pruner.prune(X.split(32), progress=False), prunekit.count(alone, X[:1])
        assert_same_weights(each.model, alone, 1e-5)
        assert (each.keep, each.plan.kept, each.flops, each.params) == (keep, plan.kept, cost.flops, cost.params)
        assert (each.moved, each.agreement) == pytest.approx((pruner.moved, pruner.agreement), rel=1e-3)
        merely_cut(dense, each.plan).load_state_dict(each.model.state_dict())

    heading, first, smallest, *_ = (line.split() for line in str(found).splitlines())
    assert heading == ["keep", "FLOPs", "parameters", "time", "speed-up", "agreement", "moved"]
    assert first[:2] == ["dense", "100.0%"]
    share, time = found[0].flops / prunekit.count(dense, X).flops, f"{1000 * found[0].seconds:.2f}"
    assert smallest[:4] == ["0.3", f"{share:.1%}", f"{found[0].params:,}", time]


def test_a_mild_budget_keeps_the_embedding_that_a_hard_one_cuts():
    dense, x = attention_models.Transformer(attention_models.Fused).eval(), torch.randn(32, 3, 12, 20)
    hard, mild = prunekit.sweep(dense, x[:1], [x], keeps=(0.15, 0.8), cuts=["width"])
    widths = [each.model.blocks[0].mlp[1].in_features for each in (hard, mild)]
    assert widths[0] < widths[1] == attention_models.WIDTH


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"keeps": ()}, ConfigError, "one or more budgets"),
        ({"keeps": 0.5}, ConfigError, "one or more budgets"),
        ({"keep": 0.5}, ConfigError, "keeps="),
        ({"keeps": (0.5, 50)}, ConfigError, "keeps=50"),
        ({"keeps": (0.5, 0.001)}, BudgetError, "keep=0.001 cannot be reached"),
    ],
)
def test_bad_budgets_are_refused_before_any_data_is_read(options, kind, message):
    with pytest.raises(kind, match=message):
        prunekit.sweep(Residual(), X[:1], iter(pytest.fail, None), **options)
