"""Fine-tunes a pruned checkpoint in a new run, with a fresh optimizer and schedule.

    python finetune.py pruned.ckpt --epochs 3 --model.lr 1e-4
    python finetune.py pruned.ckpt -c recipe.yaml            # a module of your own needs its recipe

Other options are those of `prunekit fit`. The recipe's callbacks are left out, so that nothing is pruned again.
"""

import argparse
import sys

from prunekit import PrunekitError, RestorePrunedCallback, load_pruned
from prunekit.checkpoint import read_checkpoint
from prunekit.commands.trainer_cli import build_cli
from prunekit.errors import ConfigError
from prunekit.tasks.base import TASK_ENTRY
from prunekit.utils.files import is_same_file


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("checkpoint")
    parser.add_argument("-c", "--config", action="append", default=[], help="the recipe that built the model")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", default="finetuned.ckpt")
    options, overrides = parser.parse_known_args(argv)
    if is_same_file(options.output, options.checkpoint):
        raise ConfigError(f"Writing {options.output} would replace the checkpoint. Choose another --output.")

    arguments = [word for recipe in options.config for word in ("-c", recipe)]
    arguments += ["--trainer.callbacks=[]", f"--trainer.max_epochs={options.epochs}", "--trainer.max_steps=-1"]
    is_ready_task = TASK_ENTRY in read_checkpoint(options.checkpoint)
    if is_ready_task:
        arguments += ["--model.checkpoint", options.checkpoint]
    cli = build_cli("fit", [*arguments, *overrides])
    if not is_ready_task:
        load_pruned(cli.model, options.checkpoint)
        cli.trainer.callbacks.append(RestorePrunedCallback())  # It keeps the plan in the new checkpoints.
    cli.run()
    cli.trainer.save_checkpoint(options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    try:
        main()
    except PrunekitError as error:
        print(f"finetune.py: error: {error}", file=sys.stderr)
        sys.exit(2)
