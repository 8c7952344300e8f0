"""A LoRA fit prunes its base too, and every way of saving brings the pruned model back, or fails."""

import copy
import pickle

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

import prunekit
from prunekit.errors import CheckpointError
from tests.distill.support import fit, seeded

pytestmark = pytest.mark.integrations

IDS = torch.randint(32, (64, 8), generator=torch.Generator().manual_seed(0))
BATCHES = [{"input_ids": ids, "labels": ids} for ids in IDS.split(16)]
# With the attention whole, the adapters keep their shapes, and would fit the dense base.
ONLY_MLPS = {"exclude": ["*self_attn*", "*embed_tokens*"], "cuts": ("width",)}


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def dense():
    library = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return seeded(0, library.LlamaForCausalLM, library.LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes))


def config(**options):
    return pytest.importorskip("peft").LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options)


class Module(pl.LightningModule):
    def __init__(self, **options):
        super().__init__()
        self.net, self.strict_loading = pytest.importorskip("peft").get_peft_model(dense(), config(**options)), False

    def training_step(self, batch, batch_idx):
        return self.net(**batch).loss

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key: x for key, x in checkpoint["state_dict"].items() if "lora_" in key}

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 1e-2)


def fit_with_pair(module, **options):
    callbacks = prunekit.AutoPruningCallback(0.6, start_step=0, **options), prunekit.DistillationCallback()
    return fit(module, *callbacks, data=torch.utils.data.DataLoader(BATCHES, batch_size=None))


def assert_same(loaded, model):
    torch.testing.assert_close(loaded.eval()(IDS).logits, model.eval()(IDS).logits)


@pytest.mark.parametrize(
    ("adapters", "options"),
    [({}, {}), ({}, ONLY_MLPS), ({"target_modules": "all-linear", "r": 16}, {})],
    ids=["default", "only-mlps", "all-linear"],
)
def test_a_lora_fit_prunes_its_base_and_every_saved_form_holds_that(peft, adapters, options):
    trainer = fit_with_pair(module := Module(**adapters), **options)
    model = module.net
    assert all(p.requires_grad == ("lora_" in key) for key, p in model.named_parameters())
    assert any(p.any() for key, p in model.named_parameters() if "lora_B" in key)

    for weights_only in (False, True):
        trainer.save_checkpoint("trainable.ckpt", weights_only=weights_only)
        assert_same(prunekit.load_pruned(Module(**adapters), "trainable.ckpt").net, model)

    for saved in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        saved.save_pretrained(folder := f"adapter-{id(saved)}")
        with pytest.raises(KeyError, match="load_pruned"):
            peft.PeftModel.from_pretrained(dense(), folder)
        fresh = peft.get_peft_model(dense(), peft.PeftConfig.from_pretrained(folder, subfolder="true_config"))
        assert_same(prunekit.load_pruned(fresh, folder), model)

    merged = copy.deepcopy(model).merge_and_unload()
    assert prunekit.count(merged, IDS[:1]).flops < 0.7 * prunekit.count(dense(), IDS[:1]).flops
    merged.save_pretrained("merged")
    assert_same(prunekit.load_pruned(type(merged), "merged"), model)
    prunekit.Plan.of(merged).save("merged/prunekit_plan.json")
    assert_same(prunekit.load_pruned(type(merged), "merged"), model)


@pytest.mark.parametrize("by_transformers", [False, True])
def test_adapters_that_are_added_after_the_cut_are_saved_with_their_base(peft, by_transformers):
    def with_adapters(base):
        if not by_transformers:
            return peft.get_peft_model(base, config(init_lora_weights=False))
        base.add_adapter(config(init_lora_weights=False))
        return base

    prunekit.prune(base := dense(), IDS[:1], keep=0.7, data=IDS.split(16), **ONLY_MLPS)
    assert b"prunekit." not in pickle.dumps(base)
    assert pickle.loads(pickle.dumps(base)).state_dict().keys() == base.state_dict().keys()
    (model := with_adapters(base)).save_pretrained("adapter")
    for load in (lambda: peft.PeftModel.from_pretrained(dense(), "adapter"), lambda: dense().load_adapter("adapter")):
        with pytest.raises(KeyError, match="load_pruned"):
            load()
    assert_same(prunekit.load_pruned(with_adapters(dense()), "adapter"), model)


def test_the_dense_bases_folder_is_not_saved_over(peft):
    dense().save_pretrained("base")
    model = peft.get_peft_model(dense(), config())
    prunekit.prune(model, IDS[:1], keep=0.7, data=IDS.split(16), **ONLY_MLPS)
    with pytest.raises(CheckpointError, match="folder of their own"):
        model.save_pretrained("base")
    assert_same(type(dense()).from_pretrained("base"), dense())
    for _ in range(2):
        model.save_pretrained("own")
    assert_same(prunekit.load_pruned(peft.get_peft_model(dense(), config()), "own"), model)


def test_adapters_on_a_plain_torch_model_are_saved_with_their_base(peft):
    def build():
        return seeded(
            0, lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
        )

    shared, x = config(target_modules=["0"]), torch.randn(64, 8)
    prunekit.prune(model := peft.get_peft_model(build(), shared), x[:1], keep=0.6, data=x.split(16))
    model.save_pretrained("pruned")
    with pytest.raises(KeyError, match="load_pruned"):
        peft.PeftModel.from_pretrained(build(), "pruned")
    assert torch.equal(prunekit.load_pruned(peft.get_peft_model(build(), shared), "pruned")(x), model(x))

    peft.get_peft_model(build(), shared).save_pretrained("dense")
    assert torch.equal(peft.PeftModel.from_pretrained(build(), "dense")(x), build()(x))
