import torch
from pytorch_lightning.callbacks import ModelCheckpoint

import prunekit
from tests.modules import fit
from tests.trainer import ddp_runs
from tests.trainer.ddp_runs import launch, module, pruner


def one_process(**options):
    fit(single := module(), pruner(), ModelCheckpoint(".", "one-{step}", save_top_k=-1), max_epochs=3, **options)
    return single.state_dict(), prunekit.Plan.of(single).kept


def assert_same(actual, expected, tolerance):
    assert actual[1] == expected[1] != {}
    torch.testing.assert_close(actual[0], expected[0], atol=tolerance, rtol=0)


def test_two_ranks_match_one_process_and_checkpoints_resume_at_either_world_size():
    expected = one_process()
    launch(ddp_runs.__file__, "ddp")
    for result in ("plain-0.pt", "plain-1.pt", "resumed-0.pt", "resumed-1.pt"):
        assert_same(torch.load(result), expected, 1e-4)
    assert_same(one_process(ckpt_path="two-step=4.ckpt"), expected, 1e-4)
    ranks = [torch.load(f"norm-{rank}.pt") for rank in (0, 1)]
    learned = [({key: x for key, x in state.items() if "running" not in key}, kept) for state, kept in ranks]
    assert_same(*learned, 0)  # DDP sends the running statistics round at the next forward


def test_after_ddp_spawn_the_parents_module_is_the_pruned_one():
    launch(ddp_runs.__file__, "ddp_spawn")
    assert_same(torch.load("spawn-parent.pt"), one_process(), 1e-4)
