"""Usage: man_page.py PAGE SOURCE MANUAL VERSION CONFIG_FILE DOC_FOLDER

Prints a man page. A program's is made from its help, and the rest from a section of MANUAL.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import roff
from help_text import Command, Entry, read_command

# Each page's purpose, and the title of its section from the manual, with the heading there.
PAGES = {
    "urnic.1": ("run programs on a RoCEv2 NIC in user space, and inspect it",
                "ENVIRONMENT AND EXIT STATUS", "What a command inherits"),
    "urnicd.8": ("a RoCEv2 NIC in user space", "SIGNALS AND EXIT STATUS", "urnicd"),
    "urnicd.toml.5": ("the configuration of urnicd", "DESCRIPTION", "The file"),
    "urnic-fabric.5": ("the links and switches of a modelled fabric", "DESCRIPTION", "The file"),
}


def section_of(manual: str, heading: str) -> str:
    """Without its table of options, which the program's help replaces."""
    found = re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", manual, re.MULTILINE | re.DOTALL)
    if not found:
        sys.exit(f"man_page.py: the manual has no section '{heading}'; update PAGES")
    return re.sub(r"^\| Option .*\n(\|.*\n)+", "", found[1], flags=re.MULTILINE)


def describe_option(option: Entry) -> str:
    tag = ", ".join(rf"\fB{roff.literal(name)}\fR" for name in option.names)
    notes = [option.description]
    if limits := re.search(r" in \[(\S+) - (\S+)\]", option.head):
        notes.append(f"From {limits[1]} to {limits[2]}")
    if default := re.search(r"(?<! in) \[(\S+)\]", option.head):
        notes.append(f"The default is {default[1]}")
    if option.choices:
        notes.append("One of " + ", ".join(option.choices))
    notes += re.findall(r"(?:Needs|Excludes):(?: -\S+)+", option.head)
    return roff.item(rf"{tag} \fI{option.value}\fR" if option.value else tag,
                     roff.prose(". ".join(notes) + "."))


def describe_subcommand(command: Command, program: Command) -> Iterator[str]:
    yield f".SS {roff.literal(command.usage)}\n{roff.prose(command.summary)}."
    for positional in command.positionals:
        yield roff.item(rf"\fI{positional.names[0]}\fR", roff.prose(positional.description + "."))
    yield from (describe_option(one) for one in command.options if one not in program.options)
    for block in filter(None, command.footer.split("\n\n")):
        # A subcommand inherits its parent's footer, which only points to more help.
        if "--help`" not in block:
            yield roff.example(block) if "\n  " in block else ".PP\n" + roff.prose(block)


def describe_program(program: Command) -> Iterator[str]:
    yield ".SH OPTIONS"
    yield from map(describe_option, program.options)
    if program.subcommands:
        yield ".SH COMMANDS\nEach also takes those of the options above that apply to it."
    for command in list(program.walk())[1:]:
        yield from describe_subcommand(command, program)


def make_page(page: str, source: str, manual: str, version: str, config_file: str,
              doc_folder: str) -> Iterator[str]:
    name, number = page.rsplit(".", 1)
    purpose, title, heading = PAGES[page]
    program = read_command(source, [name]) if number != "5" else None
    yield f'.TH {name.upper()} {number} "" "urnic {version}"\n.nr HY 0\n.nh\n.ad l'
    yield f".SH NAME\n{name} \\- {purpose}"
    file_usage = config_file if name == "urnicd.toml" else "urnic run --fabric FILE -- COMMAND..."
    yield f".SH SYNOPSIS\n{roff.literal(program.usage if program else file_usage)}"
    if program:
        yield from describe_program(program)
    yield f".SH {title}"
    yield from roff.from_markdown(section_of(Path(manual).read_text("utf-8"), heading))
    yield ".SH FILES"
    yield roff.item(roff.literal(config_file), "What the urnicd service reads.")
    yield roff.item(roff.literal(doc_folder), "The manual, and example configurations.")
    yield ".SH SEE ALSO"
    yield ",\n".join(".BR {} ({})".format(*other.rsplit(".", 1))
                     for other in PAGES if other != page)


if __name__ == "__main__":
    print("\n".join(make_page(*sys.argv[1:])))
