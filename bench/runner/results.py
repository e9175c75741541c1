"""What a run found, and its form in JSON."""

import datetime
import json
import os
import re
import statistics
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path


@dataclass
class Result:
    """One row in one DMA mode. The samples of `ours` and `peer` pair up by round."""

    name: str
    dma: str
    work: str
    unit: str
    peer_title: str
    message_bytes: int | None = None  # set in the sweep alone
    ours: list[float] = field(default_factory=list)
    peer: list[float] = field(default_factory=list)
    left_out: str = ""
    error: str = ""

    @property
    def ratios(self) -> list[float]:
        return [ours / peer for ours, peer in zip(self.ours, self.peer)]

    def summary(self) -> dict[str, float]:
        series = {"ours": self.ours, "peer": self.peer, "ratio": self.ratios}
        return {name: statistics.median(samples) for name, samples in series.items() if samples}


@dataclass
class Run:
    machine: str
    date: str
    is_quick: bool
    results: list[Result]

    def save(self, path: Path) -> None:
        document = asdict(self)
        for entry, result in zip(document["results"], self.results):
            entry["summary"] = result.summary()
        path.write_text(json.dumps(document, indent=1) + "\n")


def new_run(is_quick: bool) -> Run:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = (f"{len(os.sched_getaffinity(0))} cores of "
               f"{model[1] if model else os.uname().machine}, Linux {os.uname().release}")
    return Run(machine, datetime.date.today().isoformat(), is_quick, [])


def load_run(path: Path) -> Run:
    document = json.loads(path.read_text())
    results = [Result(**{each.name: entry[each.name] for each in fields(Result)})
               for entry in document["results"]]
    return Run(document["machine"], document["date"], document["is_quick"], results)
