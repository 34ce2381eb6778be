"""Gathers a table's figures round by round, and writes them as Markdown."""

import statistics
from collections.abc import Callable

from compare_runs import Contestant, Row
from compare_tables import Figure, Figures, Table

# Given a contestant's name, runs it. Gives its figures, a word that says why there are none, or None to pass.
Measure = Callable[[str, Contestant, Row], dict[str, float] | str | None]


def middle(values: list[Figure]) -> Figure:
    """One failed round spoils the cell."""
    word = next((value for value in values if isinstance(value, str)), None)
    return word or (statistics.median(values) if values else "not run")


class Samples:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.rows: list[dict[str, list[Figure]]] = [{head: [] for head in table.heads} for _ in table.rows]

    def take_round(self, measure: Measure) -> None:
        for row, cells in zip(self.table.rows, self.rows, strict=True):
            for name, entry in self.table.contestants.items():
                if any(isinstance(value, str) for value in cells[name]):
                    continue
                result = measure(name, entry(row) if callable(entry) else entry, row)
                for head, (field, scale) in self.table.columns_of(name).items() if result else ():
                    cells[head].append(result if isinstance(result, str) else result[field] * scale)

    def figures(self) -> list[Figures]:
        return [{head: middle(values) for head, values in cells.items()} for cells in self.rows]


def markdown_row(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def markdown(table: Table, figures: list[Figures]) -> str:
    heads = [table.unit, "", *table.heads, *(ratio.head for ratio in table.ratios)]
    lines = [markdown_row(heads), "|---" * len(heads) + "|"]
    results = dict(zip(table.rows, figures, strict=True))
    for row, medians in results.items():
        cells = [table.cell(head, figure) for head, figure in medians.items()]
        lines.append(markdown_row([row.shape, row.op, *cells, *(ratio.cell(row, results) for ratio in table.ratios)]))
    return "\n".join(lines)
