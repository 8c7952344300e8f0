import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import prunekit
from prunekit.errors import BudgetError
from tests.pruning.lasso.support import assert_same_weights

pytestmark = [pytest.mark.integrations, pytest.mark.filterwarnings("ignore:Some groups have lost")]
SIZES = {"vocab_size": 100, "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}


def batches(filler):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(1, 100, (64, 12), generator=generator)
    mask = torch.arange(12) < torch.randint(3, 13, (64, 1), generator=generator)
    ids = ids if filler is None else ids.where(mask, filler)
    return [{"input_ids": x, "attention_mask": m.long()} for x, m in zip(ids.split(32), mask.split(32), strict=True)]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["BertForSequenceClassification", "BertModel", "LlamaForCausalLM"])
def test_two_data_sets_that_differ_under_the_mask_give_one_model(name, attention):
    import transformers

    kind = getattr(transformers, name)
    dense = kind(kind.config_class(**SIZES, intermediate_size=64, attn_implementation=attention)).eval()
    models = [copy.deepcopy(dense) for _ in range(2)]
    for model, filler in zip(models, (0, None), strict=True):
        prunekit.prune(model, batches(0)[0], keep=0.6, data=batches(filler))
    assert_same_weights(*models, 1e-3)


def mixtral(experts):
    import transformers

    sizes = {**SIZES, "num_key_value_heads": 4, "intermediate_size": 128, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, experts_implementation=experts, attn_implementation="eager")
    return transformers.MixtralForCausalLM(config).eval()


def test_experts_in_one_grouped_product_are_refused_with_the_reason():
    with pytest.raises(BudgetError, match="grouped_mm"):
        prunekit.prune(mixtral("grouped_mm"), batches(0)[0], keep=0.5, data=batches(0))


def test_mixtral_meets_its_budget_over_all_samples():
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            for batch in batches(0):
                model(**batch)
        return counter.get_total_flops()

    model = copy.deepcopy(dense := mixtral("eager"))
    pruner = prunekit.AutoPruner(model, batches(0)[0], keep=0.85)
    pruner.prune(batches(0), progress=False)
    assert pruner.share() == pytest.approx(flops(model) / flops(dense), abs=0.01)
    assert pruner.share() <= 0.85
    assert pruner.moved > 0
