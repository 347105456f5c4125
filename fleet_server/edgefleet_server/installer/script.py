"""Joins the modules of `board` into the one file that a new board fetches, runs and keeps."""

import re
from functools import cache
from importlib.resources import files

from edgefleet_server.installer import board

# Each comes after those that it imports.
MODULES = ("system", "runtimes", "server", "packages", "service", "enrolling", "main")
_START = """\
# Installs Edgefleet's agent on this board, enrols it and starts it. It is safe to repeat.
from __future__ import annotations
"""
_OWN_IMPORT = re.compile(r"(?m)^from (__future__|edgefleet\S+) import (\([^)]*\)|.*)\n")


@cache
def text() -> str:
    sources = ((files(board) / f"{name}.py").read_text("utf-8") for name in MODULES)
    return "\n\n".join([_START, *(_OWN_IMPORT.sub("", it) for it in sources)])
