"""Results as a table for the terminal, or in Markdown."""

import statistics
from dataclasses import replace

from .results import Result, Run

MODE_TITLES = {"mapped": "Default", "copy": "`--dma copy`"}

# Rows of cells, with the titles first.
Table = list[list[str]]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")


def spread(samples: list[float], unit: str = "") -> str:
    """The median, and in brackets the lowest and the highest sample."""
    if not samples:
        return ""
    dash = " to " if min(samples) < 0 else "-"
    extent = f" ({number(min(samples))}{dash}{number(max(samples))})" if len(samples) > 1 else ""
    return f"{number(statistics.median(samples))}{unit}{extent}"


def problem(result: Result) -> str:
    if result.error:
        return "FAILED"
    return f"left out: {result.left_out}" if result.left_out else ""


def heading(run: Run) -> str:
    warning = " These runs were too short to mean anything." if run.is_quick else ""
    return f"{run.machine}, {run.date}. Medians, with the lowest and highest round.{warning}"


def text_lines(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


def markdown_lines(table: Table) -> list[str]:
    titles, *rows = (f"| {' | '.join(cells)} |" for cells in table)
    return ["", titles, "|---" * len(table[0]) + "|", *rows]


def as_text(run: Run) -> str:
    table = [["row", "dma", "unit", "urnic", "peer", "", "ratio", ""]]
    table += [[result.name, result.dma, result.unit, spread(result.ours), spread(result.peer),
               result.peer_title, spread(result.ratios, "x"), problem(result)]
              for result in run.results]
    return "\n".join([heading(run), *text_lines(table)])


def markdown_cell(result: Result) -> str:
    if problem(result) or not result.peer:
        return problem(result) or spread(result.ours)
    ours, peer = (number(statistics.median(samples)) for samples in (result.ours, result.peer))
    return f"{ours} / {peer} = {spread(result.ratios, 'x')}"


def as_markdown(run: Run) -> str:
    """A line for each row but the sweep's, with the modes side by side."""
    modes = dict.fromkeys(result.dma for result in run.results)
    titles = ["Work", "Peer", *(f"{MODE_TITLES[dma]} / peer" for dma in modes)]
    lines: dict[str, list[str]] = {}
    for result in run.results:
        if result.message_bytes is None:
            start = [f"{result.work}, {result.unit}", result.peer_title]
            lines.setdefault(result.name, start).append(markdown_cell(result))
    return "\n".join([heading(run), *markdown_lines([titles, *lines.values()])])


def change(old: list[float], new: list[float]) -> str:
    """The new median over the old one."""
    if not old or not new or statistics.median(old) == 0:
        return ""
    return f"{number(statistics.median(new) / statistics.median(old))}x"


def comparison_cells(old: Result, new: Result) -> list[str]:
    return [problem(old) or spread(old.ours), problem(new) or spread(new.ours),
            change(old.ours, new.ours),
            spread(old.ratios, "x"), spread(new.ratios, "x"), change(old.ratios, new.ratios)]


def comparison(old: Run, new: Run, in_markdown: bool) -> str:
    """Each row's figure and its ratio to the peer, from both runs. Either run may lack a row."""
    olds, news = ({(result.name, result.dma): result for result in run.results}
                  for run in (old, new))
    table = [["row", "dma", "unit", "old", "new", "new/old", "old ratio", "new ratio", "new/old"]]
    for key, result in (olds | news).items():
        absent = replace(result, ours=[], peer=[], left_out="not in this run", error="")
        table.append([*key, result.unit,
                      *comparison_cells(olds.get(key, absent), news.get(key, absent))])
    lines = markdown_lines(table) if in_markdown else text_lines(table)
    return "\n".join([f"Old: {heading(old)}", f"New: {heading(new)}", *lines])
