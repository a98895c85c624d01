"""Lays out the tables of the reports."""


def table(sides: str, lines: list[list[str]], totals: bool = False) -> list[str]:
    """`lines` as rows of text. The first is the head, and with `totals`, the last is the foot.

    `sides` has a character for each column: "<" aligns it to the left, and ">" to the right.
    """
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    layout = "  ".join(f"{{:{side}{n}}}" for side, n in zip(sides, widths, strict=False))
    head, *body = (layout.format(*line).rstrip() for line in lines)
    foot = [body.pop()] if totals else []
    rule = "-" * len(layout.format(*lines[0]))
    return [head, rule, *body, rule, *foot]
