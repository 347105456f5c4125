"""How commands talk: results on standard output, progress and errors on standard error.

Markup is off on both consoles, so names and messages from users and devices stay text.
"""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated

import msgspec
import typer
from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_common.units import printable as printable

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
YesFlag = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]

_WIDTH = None if sys.stdout.isatty() else 240  # A pipe gets whole lines.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, width=_WIDTH)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def emit(document: object, as_json: bool, show: Callable[[], object]) -> None:
    """Print a command's result: the document for programs, or what `show` prints for people."""
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(document)).decode())
    else:
        show()


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "") -> None:
    """Print a table, or say `empty` if it has no rows."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    out.print(table if table.rows or not empty else empty, soft_wrap=False)


def confirm(consequence: str, yes: bool) -> bool:
    """Ask a person at a terminal, and return whether one was asked. A script has decided."""
    asking = not yes and sys.stdin.isatty()
    if asking and not typer.confirm(f"{consequence} Go on?", err=True):
        raise EdgefleetError("Cancelled. Nothing was changed.")
    return asking


def ask_secret(what: str, *, twice: bool = False) -> str:
    """Read a secret from a person without an echo, or else from a line of standard input."""
    if sys.stdin.isatty():
        return str(typer.prompt(what, hide_input=True, confirmation_prompt=twice, err=True))
    if not (line := sys.stdin.readline()):
        raise InputError(f"{what} is read from standard input, which is empty.")
    return line.rstrip("\r\n")


def say(text: str) -> None:
    out.print(printable(text))


def local_time(seconds: float | None) -> str:
    return "" if seconds is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def size(count: float) -> str:
    return filesize.decimal(int(count))
