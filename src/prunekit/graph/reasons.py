"""Why a group is frozen, as data."""

from dataclasses import dataclass

# What a reason's `kind` can be.
OP = "op"  # an op does something to the channels that a cut would change
OUTPUT = "output"
EXCLUDED = "excluded"
ATTENTION = "attention"
STRUCTURE = "structure"  # nothing reads them, or they can only go all together
REHEARSAL = "rehearsal"
RISK = "risk"  # they could be cut at a risk, and the budget does not need them


@dataclass(frozen=True)
class FreezeReason:
    """Code looks at `kind`, never at the words. `str(reason)` completes a sentence that begins "The group ...".

    Attributes:
        text: That sentence, without the module and the line.
        op: The torch function that froze the group, if one did.
        module: The path of the innermost module that was running.
        line: The user's line, as "model.py:41".
        output: The path of the output that the group reaches, as `ignore_outputs` takes it.
    """

    kind: str
    text: str
    op: str = ""
    module: str = ""
    line: str = ""
    output: str = ""

    def __str__(self) -> str:
        where = ", ".join(filter(None, [self.module and f"in '{self.module}'", self.line]))
        return f"{self.text} ({where})" if where else self.text


EMBEDDING = "is the embedding width of an attention block"
HELD_EMBEDDING = FreezeReason(RISK, f"{EMBEDDING}, which is cut only for a budget that needs it")
IS_EXCLUDED = FreezeReason(EXCLUDED, "is excluded")


def reaches_output(path: str) -> FreezeReason:
    """`path` leads to the tensor within what the model returns. It is empty for a bare tensor."""
    return FreezeReason(OUTPUT, f"reaches an output of the model{f' ({path!r})' if path else ''}", output=path)
