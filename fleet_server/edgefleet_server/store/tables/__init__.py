"""The tables, by subject. Times are seconds since 1970, by the server's clock.

A change here needs a migration: see docs/development.md.
"""

import pkgutil
from importlib import import_module

from sqlmodel import SQLModel


def names() -> list[str]:
    """Returns the name of every table, including those that nothing has imported yet."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return list(SQLModel.metadata.tables)
