"""What `check` returns, and its form as text."""

import re
import textwrap
from dataclasses import dataclass
from os import PathLike
from typing import Any

from tf_syncnorm.model_tools.shared.table import table

WIDTH = 100


@dataclass(frozen=True)
class CheckRow:
    """One norm layer, as `check` describes it. A figure is None where it was not measured."""

    name: str
    state: str
    replicas: int | None
    backend: str | None = None
    agree: bool | None = None
    values: float | None = None
    spread: float | None = None
    lag: float | None = None


@dataclass(frozen=True, repr=False)
class CheckReport:
    """The result of `check`, which describes its attributes. It prints as a table."""

    backend: str
    replicas: int
    layers: tuple[CheckRow, ...]
    findings: tuple[str, ...]
    advice: tuple[str, ...]
    # A report that an earlier release has pickled lacks these fields, so they need defaults.
    kernels: str = "ordinary"
    _why: str = ""
    exchange: str | None = None
    _why_exchange: str = ""

    @property
    def ok(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    def plot(self, path: str | PathLike[str] | None = None) -> Any:
        """Returns a matplotlib `Figure` of the layers' figures, and saves it to `path` if given."""
        from tf_syncnorm.model_tools.check.plot import draw

        figure = draw(self.layers, _job(self))
        if path is not None:
            figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        facts = [_job(self), textwrap.fill(f"Kernels: {self.kernels}. {self._why}", WIDTH)]
        if self.exchange:
            facts.append(textwrap.fill(f"Exchange: {self.exchange}. {self._why_exchange}", WIDTH))
        parts = ["\n".join(facts), _table(self.layers)]
        parts.append("OK: nothing looks unintended." if self.ok else _list("NOT OK", self.findings))
        if self.advice:
            parts.append(_list("Advice", self.advice))
        return "\n\n".join(parts)


def _job(report: CheckReport) -> str:
    if report.replicas == 1:
        return "1 replica, so nothing is shared. To use several, see `strategy.scope()` or Horovod."
    return f"{report.replicas} replicas, connected by {report.backend}."


def _table(rows: tuple[CheckRow, ...]) -> str:
    if not rows:
        return "The model has no batch norm or group norm layer."
    lines, footnotes = [["Layer", "State", "Replicas", "Backend", "Moving statistics"]], []
    if measured := any(row.values is not None for row in rows):
        lines[0] += ["Values", "Spread", "Lag"]
        footnotes = [
            "Values: how many one replica sees for each channel, in one call.",
            "Spread: from a replica's own statistics to the whole batch's, in standard deviations.",
            "Lag: from the moving statistics to the data's, in standard deviations.",
        ]
    for row in rows:
        replicas = "?" if row.replicas is None else str(row.replicas)
        agree = {True: "agree", False: "DIFFER", None: "-"}[row.agree]
        lines.append([row.name, row.state, replicas, row.backend or "-", agree])
        if measured:
            figures = (row.values, ",.0f"), (row.spread, ".2f"), (row.lag, ".2f")
            lines[-1] += ["-" if x is None else format(x, form) for x, form in figures]
    return "\n".join(table("<<><<>>>", lines) + footnotes)


def _list(title: str, items: tuple[str, ...]) -> str:
    """`items` as a wrapped list of bullet points under `title`."""
    wrapper = textwrap.TextWrapper(
        WIDTH, "- ", "  ", break_long_words=False, break_on_hyphens=False
    )
    # A call that the user is meant to copy must not be broken across lines. So while we wrap the
    # text, the spaces between backticks are NUL characters.
    glued = (re.sub("`.*?`", lambda code: code[0].replace(" ", "\0"), item) for item in items)
    return "\n".join([f"{title}:", *map(wrapper.fill, glued)]).replace("\0", " ")
