"""Usage: completion.py PROGRAM TEMPLATE

Prints PROGRAM's bash completion: TEMPLATE, with the grammar from the program's help filled in.
"""

import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from help_text import Command, read_command


def grammar_of(program: Command) -> Iterator[tuple[str, list[str]]]:
    for command in program.walk():
        path = " ".join(command.words)
        yield f"{path} options", [name for option in command.options for name in option.names]
        yield f"{path} subcommands", [one.words[-1] for one in command.subcommands]
        for index, positional in enumerate(command.positionals):
            yield f"{path} {index}", positional.choices or positional.names
        for option in command.options:
            if option.value:
                yield from ((f"{path} {name}", option.choices or [option.value])
                            for name in option.names)


def main(program: Path, template: Path) -> None:
    rows = [f"        [{shlex.quote(key)}]={shlex.quote(' '.join(words))}"
            for key, words in grammar_of(read_command(str(program.absolute()), [program.name]))
            if words]
    text = template.read_text().replace("        # GRAMMAR", "\n".join(rows))
    print(text.replace("PROGRAM", program.name), end="")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
