"""Other libraries' private names stand in two modules only, and each is still where those modules expect it."""

import ast
import importlib.util
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import prunekit

ROOT = Path(prunekit.__file__).parent
COMPAT = [ROOT / "utils" / "torch_compat.py", ROOT / "trainer" / "compat.py"]

# Where each name is defined. It must be an attribute or a submodule of that object, or be set by its source.
HOMES = {
    "torch": "_C _ops _dynamo _functorch _check _lazy_clone _shape_as_tensor",
    "torch._C": "_current_graph_task_id _is_fwd_grad_enabled",
    "torch._ops:OpOverloadPacket": "_qualified_op_name",
    "torch._dynamo.eval_frame:OptimizedModule": "_orig_mod",
    "torch:Tensor": "_version _backward_hooks _post_accumulate_grad_hooks",
    "torch.export:ExportedProgram": "_guards_code",
    "torch.mps": "_is_in_bad_fork",
    "torch.nn:Module": "_parameters _buffers _modules _non_persistent_buffers_set _forward_hooks _forward_pre_hooks "
    "_state_dict_pre_hooks _compiled_call_impl _metadata",
    "torch.nn:MultiheadAttention": "_qkv_same_embed_dim",
    "torch.nn:RNNBase": "_init_flat_weights",
    "torch.nn.modules.batchnorm": "_BatchNorm _NormBase",
    "torch.nn.modules.module": "_global_forward_hooks _global_forward_pre_hooks",
    "torch.overrides": "_get_current_function_mode",
    "torch.nn.modules.conv": "_ConvNd",
    "torch.nn.modules.dropout": "_DropoutNd",
    "torch.nn.parallel:DistributedDataParallel": "_remove_autograd_hooks _comm_hooks _module_parameters "
    "_static_graph_delay_allreduce_enqueued",
    "torch.optim.lr_scheduler:OneCycleLR": "_schedule_phases",
    "torch.utils": "_python_dispatch",
    "torch.utils._python_dispatch": "_get_current_dispatch_mode _pop_mode_temporarily",
    "torch.utils.data:DataLoader": "_iterator",
    "torchvision.models.detection": "_utils",
    "torchvision.models.detection.transform": "_resize_image_and_masks",
    "huggingface_hub:ModelHubMixin": "_hub_mixin_config _save_pretrained",
    "transformers:GenerationMixin": "_get_static_cache_init_shape",
    "pytorch_lightning:LightningModule": "_trainer _fabric _compiler_ctx _set_hparams "
    "_current_fx_name _metric_attributes",
    "pytorch_lightning.callbacks:ModelCheckpoint": "_last_checkpoint_saved _last_global_step_saved _link_checkpoint "
    "_monitor_candidates _save_topk_checkpoint",
    "pytorch_lightning.loops": "_Loop",
    "pytorch_lightning.loops:_EvaluationLoop": "_last_val_dl_reload_epoch",
    "pytorch_lightning.loops:_TrainingEpochLoop": "_should_accumulate",
    "pytorch_lightning.loops.progress": "_BaseProgress",
    "pytorch_lightning.strategies:Strategy": "_lightning_optimizers",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.data_connector": "_DataConnector _DataHookSelector",
    "pytorch_lightning.trainer.connectors.logger_connector": "_LoggerConnector",
    "pytorch_lightning.trainer.connectors.logger_connector.result": "_ResultCollection",
    "pytorch_lightning.callbacks:EarlyStopping": "_run_early_stopping_check",
    "pytorch_lightning.callbacks:StochasticWeightAveraging": "_average_model",
    "pytorch_lightning.callbacks:WeightAveraging": "_average_model",
    "pytorch_lightning.cli:LightningCLI": "_add_configure_optimizers_method_to_model _instantiator _class_path",
    "pytorch_lightning.core.mixins:HyperparametersMixin": "_hparams_initial",
    "pytorch_lightning.loops.fit_loop:_FitLoop": "_combined_loader _data_fetcher",
    "pytorch_lightning.strategies:DDPStrategy": "_pl_static_graph_delay_done",
    "pytorch_lightning.strategies.launchers": "_MultiProcessingLauncher",
    "pytorch_lightning.utilities:CombinedLoader": "_iterator",
}
KNOWN = {name for names in HOMES.values() for name in names.split()}
# Documented in spite of their underscore: namedtuples' methods, `sys._getframe`, and lxml's type of element.
PUBLIC = {"_replace", "_fields", "_make", "_asdict", "_getframe", "_Element"}
AFFIX_METHODS = {"startswith", "endswith", "removeprefix", "removesuffix"}
# Parts of the names of ops and of settings, which only look private.
NOT_NAMES = {("failures.py", "_ALLOC_FAILED"), ("spatial.py", "_with_indices"), ("transformers.py", "_implementation")}


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.arg):
            yield node.arg if isinstance(node, ast.arg) else node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store) and (isinstance(node, ast.Name) or is_on_self(node)):
            yield node.id if isinstance(node, ast.Name) else node.attr


def is_on_self(node):
    owner = node.value if isinstance(node, ast.Attribute) else None
    return getattr(getattr(owner, "func", owner), "id", None) in ("self", "cls", "super")


def foreign_names(tree, inherited=frozenset()):
    """The private names that a module uses and does not define: in attributes, imports, keywords and strings."""
    defined, affixes = set(defined_in(tree)), set()
    own, on_self = defined - KNOWN | PUBLIC, defined | inherited
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in AFFIX_METHODS:
            affixes.update(part for argument in node.args for part in ast.walk(argument))
        elif isinstance(node, ast.JoinedStr):
            affixes.update(part for part in node.values if not str(getattr(part, "value", "")).startswith("."))
        elif isinstance(node, ast.Attribute) and not (is_on_self(node) and node.attr in on_self):
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
        elif isinstance(node, ast.keyword):
            names = [node.arg or ""]
        elif isinstance(node, ast.Constant) and node not in affixes and re.fullmatch(r"[\w.]+", str(node.value)):
            names = [str(node.value)]
        for name in ".".join(names).split("."):
            if re.fullmatch(r"_(?!prunekit)[A-Za-z]\w*", name) and name not in own:
                yield node.lineno, name


@pytest.fixture(scope="module")
def trees():
    return {path: ast.parse(path.read_text(encoding="utf-8")) for path in sorted(ROOT.rglob("*.py"))}


def test_no_other_module_uses_a_private_name_of_a_library(trees):
    others = {path: tree for path, tree in trees.items() if path not in COMPAT}
    inherited = {name for tree in others.values() for name in defined_in(tree)} - KNOWN
    found = [
        f"{path.relative_to(ROOT)}:{line}: {name}"
        for path, tree in others.items()
        for line, name in foreign_names(tree, inherited)
        if (path.name, name) not in NOT_NAMES
    ]
    assert not found, "Use a public way, or a function in utils/torch_compat.py or trainer/compat.py:\n" + "\n".join(
        found
    )


def test_the_search_finds_each_way_of_naming():
    source = "import a._b\nfrom c._d import _e\nx._f(_g=1)\ngetattr(x, '_h')\nf'{x}._i'\nx.endswith('_j')\nself._k = 1"
    assert {name for _, name in foreign_names(ast.parse(source))} == {"_b", "_d", "_e", "_f", "_g", "_h", "_i"}


def test_every_gathered_name_has_its_home_listed(trees):
    used = {name for path in COMPAT for _, name in foreign_names(trees[path])}
    assert used == KNOWN


@pytest.mark.parametrize("home", HOMES)
def test_private_names_have_not_moved(home):
    pytest.importorskip(re.split("[.:]", home)[0])
    owner = pkgutil.resolve_name(home)
    for name in HOMES[home].split():
        if inspect.ismodule(owner):
            is_there = hasattr(owner, name) or importlib.util.find_spec(f"{home}.{name}")
        else:
            is_there = hasattr(owner, name) or re.search(rf"""[."']{name}\b""", inspect.getsource(owner))
        assert is_there, f"{home} no longer has {name}. Mend its use in utils/torch_compat.py or trainer/compat.py."
