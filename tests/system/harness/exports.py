"""Calls to whatever a libibverbs exports, written from the prototypes in its own headers."""

import re
from dataclasses import dataclass
from pathlib import Path

from harness.applications import PROGRAMS
from harness.process import run

OBJECTS = PROGRAMS / "every_object.h"


@dataclass(frozen=True)
class Export:
    name: str
    version: str
    is_default: bool


@dataclass
class Call:
    statement: str  # prints the function's name, its result and errno
    takes_object: bool


def public_exports(library: Path) -> set[Export]:
    listing = run(["nm", "--dynamic", "--defined-only", library]).stdout
    return {Export(name, version, at == "@@")
            for name, at, version in re.findall(r" T (\w+)(@@?)(IBVERBS_1\.\d+)$", listing, re.M)}


def prototypes(include: Path, scratch: Path) -> dict[str, tuple[str, list[str]]]:
    """Each function's result type and parameter types, as the compiler reads them."""
    listing = scratch / "prototypes"
    run(["gcc", f"-I{include}", "-fsyntax-only", "-aux-info", listing, "-xc", OBJECTS])
    found = re.findall(r"extern (.*?) ?(\w+) \((.*)\);", listing.read_text())
    return {name: (result, [] if parameters == "void" else parameters.split(", "))
            for result, name, parameters in found}


def write_call(export: Export, result: str, parameters: list[str], header: str) -> Call:
    made = re.findall(r"struct (\w+)\* \1;", OBJECTS.read_text())
    with_context = re.findall(r"struct (\w+) \{\s*struct ibv_context\s*\*context;", header)

    def argument(parameter: str) -> str:
        pointee = re.fullmatch(r"(?:const )?struct (\w+) \*", parameter)
        if pointee and pointee[1] in made:
            return f"objects.{pointee[1]}"
        if pointee and pointee[1] in with_context:
            return "stand_in()"
        return "zeros()" if "*" in parameter else "1"

    arguments = [argument(parameter) for parameter in parameters]
    function = f'((__typeof__(&{export.name}))find("{export.name}", "{export.version}"))'
    value = f"{function}({', '.join(arguments)})"
    return Call(f'show("{export.name}", (errno = 0, {value}{", 0" if result == "void" else ""}));',
                any(word.startswith(("objects.", "stand_in")) for word in arguments))


def write_program(calls: list[Call]) -> str:
    return "\n".join([
        "#define _GNU_SOURCE",
        "#include <dlfcn.h>",
        f'#include "{OBJECTS}"',
        "#define find(name, version) made(dlvsym(RTLD_DEFAULT, name, version))",
        "#define show(name, call) \\",
        '  { long result = (long)call; printf("%s %ld %d\\n", name, result, errno); }',
        "int main(void) {",
        "  setbuf(stdout, NULL);",
        "  make_objects();",
        *(f"  {call.statement}" for call in calls),
        "}", ""])
