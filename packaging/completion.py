"""Usage: completion.py PROGRAM TEMPLATE MANUAL

Prints PROGRAM's bash completion: TEMPLATE, with the grammar from the program's help filled in.
The keys of --set come from MANUAL's tables.
"""

import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from help_text import Command, read_command


def keys_in(manual: str) -> Iterator[str]:
    """Each as the start of an assignment, such as "dataplane.lcores="."""
    reference = manual.partition("\n## The file\n")[2].partition("\n## ")[0]
    prefix = ""
    for table, key in re.findall(r"^### `\[+([\w.]+)|^\| `(\w+)` \|", reference, re.MULTILINE):
        if table:
            prefix = f"{table}."
        else:
            yield f"{prefix}{key}="


def grammar_of(program: Command, keys: list[str]) -> Iterator[tuple[str, list[str]]]:
    for command in program.walk():
        path = " ".join(command.words)
        yield f"{path} options", [name for option in command.options for name in option.names]
        yield f"{path} subcommands", [one.words[-1] for one in command.subcommands]
        for index, positional in enumerate(command.positionals):
            yield f"{path} {index}", positional.choices or positional.names
        for option in command.options:
            if option.names == ["--set"]:
                yield f"{path} --set", keys
            elif option.value:
                yield from ((f"{path} {name}", option.choices or [option.value])
                            for name in option.names)


def main(program: Path, template: Path, manual: Path) -> None:
    grammar = grammar_of(read_command(str(program.absolute()), [program.name]),
                         list(keys_in(manual.read_text("utf-8"))))
    rows = [f"        [{shlex.quote(key)}]={shlex.quote(' '.join(words))}"
            for key, words in grammar if words]
    text = template.read_text().replace("        # GRAMMAR", "\n".join(rows))
    print(text.replace("PROGRAM", program.name), end="")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
