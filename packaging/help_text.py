"""Reads a program's commands and options out of its --help, as help_formatter.h lays it out."""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

# Each description starts here, on the next line if the name is too long.
DESCRIPTION_COLUMN = 30


@dataclass
class Entry:
    """An option, a positional argument or a subcommand."""

    head: str  # such as "--seed N Needs: --loss"
    description: str

    @property
    def names(self) -> list[str]:
        return self.head.split()[0].split(",")

    @property
    def choices(self) -> list[str]:
        found = re.search(r":\{(.*?)\}", self.head)
        return found[1].split(",") if found else []

    @property
    def value(self) -> str:
        """What an option takes, or nothing for a flag."""
        found = re.match(r"\S+ (?!Needs:|Excludes:|REQUIRED)(\w+)", self.head)
        return {"UINT": "N", "INT": "N"}.get(found[1], found[1]) if found else ""


@dataclass
class Command:
    words: list[str]  # such as ["urnic", "flow", "add"]
    summary: str
    usage: str
    positionals: list[Entry]
    options: list[Entry]
    subcommands: list["Command"]
    footer: str

    def walk(self) -> Iterator["Command"]:
        yield self
        for subcommand in self.subcommands:
            yield from subcommand.walk()


def read_entries(text: str) -> list[Entry]:
    entries = []
    for item in re.split(r"\n(?=  \S)", text):
        head, wrapped, description = item.partition("\n")
        if not wrapped or head[:DESCRIPTION_COLUMN].endswith("  "):
            head, description = item[:DESCRIPTION_COLUMN], item[DESCRIPTION_COLUMN:]
        entries.append(Entry(head.strip(), " ".join(description.split())))
    return entries


def read_command(program: str, words: list[str]) -> Command:
    text = subprocess.run([program, *words[1:], "--help"], check=True, stdout=subprocess.PIPE,
                          encoding="utf-8").stdout
    opening, *blocks = text.strip().split("\n\n")
    summary, usage = opening.split("\nUsage: ")
    lists: dict[str, list[Entry]] = {"Positionals:": [], "Options:": [], "Subcommands:": []}
    footer = []
    for block in blocks:
        title, _, body = block.strip("\n").partition("\n")
        if title in lists:
            lists[title] = read_entries(body)
        else:
            footer.append(block)
    subcommands = [read_command(program, [*words, entry.names[0]])
                   for entry in lists["Subcommands:"]]
    return Command(words, summary, usage, lists["Positionals:"], lists["Options:"], subcommands,
                   "\n\n".join(footer))
