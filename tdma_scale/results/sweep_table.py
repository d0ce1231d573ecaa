"""A sweep's table: means over seeds, their spread, and paired differences, as Markdown, CSV and LaTeX."""

import csv
import io
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tdma_scale.results.escaping import latex_text, markdown_text, spreadsheet_text
from tdma_scale.results.metrics import ACCURACIES, Scores

COMPARED = ("all", "few")
LEGEND = (
    "Accuracy in percent: mean ± standard deviation over seeds. "
    "Differences from the baseline are taken seed by seed."
)


@dataclass(frozen=True)
class Outcome:
    row: str
    column: str
    seed: int
    scores: Scores | None  # None if the cell failed
    baseline: str
    paper: list[float]  # as many of ACCURACIES as the paper gives


@dataclass(frozen=True)
class Spread:
    mean: float | None
    deviation: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        mean = statistics.fmean(values) if values else None
        return cls(mean, statistics.stdev(values) if len(values) > 1 else None)

    def text(self, sign: str = "") -> str:
        if self.mean is None:
            return "–"
        return f"{self.mean:{sign}.2f}" + ("" if self.deviation is None else f" ± {self.deviation:.2f}")


@dataclass(frozen=True)
class Line:
    row: str
    column: str
    seeds: int
    failed: int
    baseline: str
    accuracies: dict[str, Spread]
    differences: dict[str, Spread]
    paper: list[float]


def summarise(outcomes: Sequence[Outcome]) -> list[Line]:
    groups: dict[tuple[str, str], list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.column, outcome.row].append(outcome)

    def by_seed(column: str, row: str, name: str) -> dict[int, float]:
        found = {one.seed: one.scores[name] for one in groups.get((column, row), []) if one.scores}
        return {seed: value for seed, value in found.items() if value is not None}

    lines = []
    columns = list(dict.fromkeys(column for column, _ in groups))
    for column, row in sorted(groups, key=lambda key: columns.index(key[0])):
        members, accuracies, differences = groups[column, row], {}, {}
        baseline, done = members[0].baseline, sum(one.scores is not None for one in members)
        for name in ACCURACIES:
            own = by_seed(column, row, name)
            other = by_seed(column, baseline, name) if baseline != row else {}
            accuracies[name] = Spread.of(list(own.values()))
            differences[name] = Spread.of([own[seed] - other[seed] for seed in own if seed in other])
        failed = len(members) - done
        lines.append(Line(row, column, done, failed, baseline, accuracies, differences, members[0].paper))
    return lines


def as_markdown(lines: Sequence[Line]) -> str:
    head, *rows = _cells(lines, markdown_text)
    rule = ["---", *["---:"] * (len(head) - 1)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (head, rule, *rows)) + f"\n{LEGEND}\n"


def as_latex(lines: Sequence[Line]) -> str:
    head, *rows = (
        " & ".join(cells).replace("±", r"$\pm$").replace("–", "--") + r" \\"
        for cells in _cells(lines, latex_text)
    )
    start = rf"\begin{{tabular}}{{l{'r' * head.count(' & ')}}}"
    return "\n".join([start, r"\hline", head, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])


def as_csv(lines: Sequence[Line]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    parts = ("", "_std", "_difference", "_difference_std", "_paper")
    measures = [name + part for name in ACCURACIES for part in parts]
    writer.writerow(["row", "column", "baseline", "seeds", "failed", *measures])
    for line in lines:
        cells = [*map(spreadsheet_text, (line.row, line.column, line.baseline)), line.seeds, line.failed]
        paper = dict(zip(ACCURACIES, line.paper, strict=False))
        for name in ACCURACIES:
            own, difference = line.accuracies[name], line.differences[name]
            numbers = own.mean, own.deviation, difference.mean, difference.deviation, paper.get(name)
            cells += ["" if number is None else f"{number:.4f}" for number in numbers]
        writer.writerow(cells)
    return text.getvalue()


FORMATS: dict[str, tuple[str, Callable[[Sequence[Line]], str]]] = {
    "markdown": ("table.md", as_markdown),
    "csv": ("table.csv", as_csv),
    "latex": ("table.tex", as_latex),
}


def render_tables(outcomes: Sequence[Outcome]) -> dict[str, str]:
    """Each format's text, by the name of its file."""
    lines = summarise(outcomes)
    return {file: render(lines) for file, render in FORMATS.values()}


def _cells(lines: Sequence[Line], escape: Callable[[str], str]) -> list[list[str]]:
    several_baselines = len({line.baseline for line in lines}) > 1
    with_paper = any(line.paper for line in lines)
    head = ["row", "seeds", *ACCURACIES, *(f"{name} vs baseline" for name in COMPARED)]
    table = [
        head + ["baseline"] * several_baselines + ["the paper's (all / many / medium / few)"] * with_paper
    ]
    for line in lines:
        table.append(
            [
                escape(line.row + (f" ({line.column})" if line.column else "")),
                str(line.seeds) + (f" ({line.failed} failed)" if line.failed else ""),
                *(line.accuracies[name].text() for name in ACCURACIES),
                *(line.differences[name].text("+") for name in COMPARED),
                *[escape(line.baseline)] * several_baselines,
                *[" / ".join(f"{number:.2f}" for number in line.paper) or "–"] * with_paper,
            ]
        )
    return table
