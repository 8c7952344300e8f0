"""What the latest release documented still works. Additions are free."""

import json
from pathlib import Path

import pytest

import prunekit
from prunekit.cli import main
from tests.release import interface, runs

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAMES = json.loads((FIXTURES / "released_names.json").read_text())
FLAGS = json.loads((FIXTURES / "released_commands.json").read_text())
RECIPES = FLAGS.pop("recipes by name")
# The changelog gives each of these.
NEW_DEFAULTS = {"prunekit.AutoPruningCallback": {"start_step"}, "prunekit.AutoPruner": {"start_step"}}


@pytest.mark.parametrize("path", NAMES)
def test_released_name_takes_the_same_calls(path):
    released, today = NAMES[path], interface.describe(path)
    assert set(released) <= set(today)
    positional = [name for name in released if released[name]["positional"]]
    assert [name for name in today if today[name]["positional"]][: len(positional)] == positional
    unchanged = released.keys() - NEW_DEFAULTS.get(path, set())
    defaults = {name: released[name]["default"] for name in unchanged if released[name]["default"] is not None}
    assert {name: today[name]["default"] for name in defaults} == defaults
    assert [name for name in today if name not in released and today[name]["default"] is None] == []


@pytest.mark.parametrize("command", FLAGS)
def test_released_command_keeps_its_flags(command):
    assert set(FLAGS[command]) <= set(interface.flags(command))


def test_released_recipes_are_still_copied_out_by_name():
    for name in RECIPES:
        assert main(["recipes", name]) == 0
        assert Path(Path(name).name).stat().st_size


def test_results_keep_their_documented_attributes():
    module, example = runs.Net(), runs.IMAGES[:1]
    group = next(group for group in prunekit.trace(module, example).groups if group.name == "a")
    assert (group.width, set(group.members), group.frozen_because) == (10, {"a", "b"}, None)
    cost = prunekit.count(module, example)
    assert (cost.macs, cost.flops, cost.params) == (17028, 34056, 549)
    assert cost.layers["fc"].macs == 36
    assert cost.activations > cost.layers["stem"].activations == 288
    runs.fit(module, [callback := runs.fisher()], 2)
    assert callback.done
    assert [step for step, _ in callback.history] == [2, 4, 6]
    assert callback.plan.kept == prunekit.Plan.of(module).kept != {}
    assert "a" in [group.name for group in callback.analysis.groups]
