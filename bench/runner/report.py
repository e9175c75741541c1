"""Results as a table for the terminal, or in Markdown."""

import statistics

from .results import Result, Run

MODE_TITLES = {"mapped": "Default", "copy": "`--dma copy`"}


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")


def spread(samples: list[float], unit: str = "") -> str:
    if not samples:
        return ""
    extent = f" ({number(min(samples))}-{number(max(samples))})" if len(samples) > 1 else ""
    return f"{number(statistics.median(samples))}{unit}{extent}"


def verdict(result: Result) -> str:
    if result.error or result.left_out:
        return "FAILED" if result.error else f"left out: {result.left_out}"
    if result.is_met is None:
        return ""
    bound = f"≤ {result.at_most:g}" if result.at_least is None else f"≥ {result.at_least:g}"
    return f"{bound}{'x' if result.peer else ''}: {'met' if result.is_met else 'MISSED'}"


def heading(run: Run) -> str:
    warning = " These runs were too short to mean anything." if run.is_quick else ""
    return f"{run.machine}, {run.date}. Medians, with ranges.{warning}"


def as_text(run: Run) -> str:
    table = [["row", "dma", "unit", "urnic", "peer", "", "ratio", "target"]]
    table += [[result.name, result.dma, result.unit, spread(result.ours), spread(result.peer),
               result.peer_title, spread(result.ratios, "x"), verdict(result)]
              for result in run.results]
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    return "\n".join([heading(run), *lines])


def markdown_cells(result: Result) -> list[str]:
    if not result.ours or result.error:
        return [verdict(result).lower(), ""]
    if not result.peer:
        return [spread(result.ours), verdict(result).replace("MISSED", "**missed**")]
    ours, peer = (number(statistics.median(samples)) for samples in (result.ours, result.peer))
    return [f"{ours} / {peer} = {spread(result.ratios, 'x')}",
            verdict(result).replace("MISSED", "**missed**")]


def as_markdown(run: Run) -> str:
    """A line for each row but the sweep's, with the modes side by side."""
    modes = list(dict.fromkeys(result.dma for result in run.results))
    titles = ["Work", "Peer"]
    for dma in modes:
        titles += [f"{MODE_TITLES[dma]} / peer", "Target"]
    lines: dict[str, list[str]] = {}
    for result in run.results:
        if result.message_bytes is None:
            start = [f"{result.work}, {result.unit}", result.peer_title]
            lines.setdefault(result.name, start).extend(markdown_cells(result))
    table = [f"| {' | '.join(cells)} |" for cells in (titles, *lines.values())]
    return "\n".join([heading(run), "", table[0], "|---" * len(titles) + "|", *table[1:]])
