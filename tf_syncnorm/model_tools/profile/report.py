"""What `profile` returns, and its form as text."""

from collections import Counter
from dataclasses import dataclass

from tf_syncnorm.model_tools.shared import tree
from tf_syncnorm.model_tools.shared.table import table


@dataclass(frozen=True)
class ProfileRow:
    """One layer's own costs, over all its calls, without those of the layers inside it."""

    name: str
    kind: str
    parameters: int
    flops: int | None
    collectives: int
    bytes: int


@dataclass(frozen=True, repr=False)
class ProfileReport:
    """The rows of `layers`, and their totals. It prints as a table."""

    layers: tuple[ProfileRow, ...]
    parameters: int
    flops: int | None
    collectives: int
    bytes: int
    independent: tuple[tuple[str, ...], ...] = ()

    def __repr__(self) -> str:
        total = ProfileRow("Total", "", self.parameters, self.flops, self.collectives, self.bytes)
        lines = [["Layer", "Kind", "Parameters", "FLOPs", "Collectives", "Bytes"]]
        for row in (*self.layers, total):
            figures = (row.parameters, row.flops, row.collectives, row.bytes)
            lines.append([row.name, row.kind, *("?" if n is None else f"{n:,}" for n in figures)])
        footnotes = [
            "FLOPs: one sample's forward pass, at 2 for a multiply-add.",
            "Collectives and bytes: one replica's training step, when there are several replicas.",
        ]
        if self.flops is None:
            footnotes.append(
                "?: depends on a size that is not known. For a given input, profile "
                "`keras.Model(x, model(x))` with `x = keras.Input(shape)`."
            )
        if self.independent:
            footnotes.append(
                "The layers on each line below do not depend on each other, so `sn.Parallel` "
                "could send them in one message:"
            )
        for names in self.independent:
            counted = [x if n == 1 else f"{x} ({n} calls)" for x, n in Counter(names).items()]
            footnotes.append(f"  {tree.some(counted)}")
        return "\n".join(table("<<>>>>", lines, totals=True) + footnotes)
