"""Turns the Markdown that the manual uses into man page source."""

import re
from collections.abc import Iterator

CHARACTERS = {"\\": r"\e", "-": r"\-", "'": r"\(aq", '"': r"\(dq", "`": r"\(ga", "^": r"\(ha",
              "~": r"\(ti"}


def literal(text: str) -> str:
    text = "".join(CHARACTERS.get(letter, letter if letter.isascii() else f"\\[u{ord(letter):04X}]")
                   for letter in text)
    return re.sub(r"^\.", r"\\&.", text, flags=re.MULTILINE)


def prose(text: str) -> str:
    """Links lose their targets, and code is bold."""
    text = re.sub(r"\[([^][]+)\]\([^)]+\)", r"\1", text).replace("**", "")
    return "".join(rf"\fB{literal(part)}\fR" if index % 2 else literal(part)
                   for index, part in enumerate(text.split("`")))


def example(text: str) -> str:
    return f".PP\n.RS 2\n.EX\n{literal(text)}\n.EE\n.RE"


def item(tag: str, text: str) -> str:
    return f".TP\n{tag}\n{text}"


def table(block: str) -> Iterator[str]:
    """A terminal is too narrow for columns, so each row is an item named by its first cell."""
    titles, _, *rows = [[cell.strip().replace("\\|", "|")
                         for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
                        for line in block.splitlines()]
    for name, *cells, meaning in rows:
        facts = [f"{title}: {cell}" for title, cell in zip(titles[1:], cells) if cell]
        yield item(prose(name), "\n.br\n".join(map(prose, [meaning, *facts])))


def from_markdown(text: str) -> Iterator[str]:
    for index, part in enumerate(re.split(r"^```.*\n", text, flags=re.MULTILINE)):
        if index % 2:
            yield example(part.rstrip())
            continue
        for block in filter(None, map(str.strip, part.split("\n\n"))):
            if block.startswith("#"):
                yield ".SS " + literal(block.lstrip("# ").replace("`", ""))
            elif block.startswith("|"):
                yield from table(block)
            elif block.startswith("- "):
                for point in block[2:].split("\n- "):
                    yield ".IP \\(bu 2\n" + prose(" ".join(point.split()))
            else:
                yield ".PP\n" + prose(block)
