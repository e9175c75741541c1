"""Takes turns between urnic and its peers, so that a change in the machine's load affects both."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .lab import Lab
from .process import Failure, Unavailable
from .results import Result
from .stock import Figures


@dataclass(frozen=True, eq=False)
class Probe:
    """One measurement. It runs once a round, or once for each mode, however many rows use it."""

    take: Callable[[Lab, str], Figures]
    depends_on_dma: bool = True


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    unit: str
    ours: tuple[Probe, str]  # with the name of the figure
    peer_title: str = ""
    peer: tuple[Probe, str] | None = None
    message_bytes: int | None = None
    rounds: int = 3

    def blank_result(self, dma: str) -> Result:
        return Result(self.name, dma, self.work, self.unit, self.peer_title, self.message_bytes)


class Round:
    def __init__(self, lab: Lab):
        self._lab = lab
        self._taken: dict[tuple[Probe, str], Figures] = {}

    def _figure(self, source: tuple[Probe, str], dma: str) -> float:
        probe, name = source
        key = (probe, dma if probe.depends_on_dma else "")
        if key not in self._taken:
            self._taken[key] = probe.take(self._lab, dma)
        return self._taken[key][name]

    def add_sample(self, row: Row, result: Result) -> None:
        try:
            peer = [self._figure(row.peer, result.dma)] if row.peer else []
            if 0 in peer:
                raise Failure(f"{row.peer_title} measured zero")
            result.ours.append(self._figure(row.ours, result.dma))
            result.peer += peer
        except Unavailable as reason:
            result.left_out = str(reason)
        except Failure as error:
            result.error = str(error)
            print(f"bench: {row.name}, {result.dma}: {error}", file=sys.stderr)


def measure(lab: Lab, rows: Sequence[Row], modes: Sequence[str],
            rounds: int | None) -> list[Result]:
    work = [(row, row.blank_result(dma)) for row in rows for dma in modes]
    for number in range(rounds or max(row.rounds for row in rows)):
        this_round = Round(lab)
        for row, result in work:
            if number >= (rounds or row.rounds) or result.left_out or result.error:
                continue
            this_round.add_sample(row, result)
            if len(result.ours) > number:
                beside = f" beside {result.peer[-1]:.4g}" if result.peer else ""
                print(f"round {number + 1}: {row.name}, {result.dma}: {result.ours[-1]:.4g}"
                      f"{beside} {row.unit}", file=sys.stderr)
    return [result for _, result in work]
