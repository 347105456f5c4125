"""Compares releases at each site before a command sends one out, where this machine can."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from edgefleet.cli.console import err, printable
from edgefleet_common.errors import EdgefleetError, ModelError, UnavailableError
from edgefleet_ota.errors import CodeNotAllowedError
from edgefleet_ota.manifest import AGENT

if TYPE_CHECKING:
    from edgefleet.client import Client

HELD = 3  # The exit status for a release that went out, but not to every site.


def tell(text: str) -> None:
    err.print(printable(text))


@contextmanager
def where_possible() -> Iterator[None]:
    """Goes on without it if the releases cannot run here. The server's preview then says so."""
    try:
        yield
    except CodeNotAllowedError:
        tell("Not compared at each site: `release compare --allow-code` runs their Python steps.")
    except (UnavailableError, ModelError) as error:
        tell(f"Not compared at each site. {error}")
    except EdgefleetError as error:
        if error.code != "denied":
            raise


def compare_with_replaced(client: "Client", release: str, plan: Mapping[str, Any]) -> None:
    from edgefleet.client.http import split_release

    name = split_release(release)[0]
    if plan["accept_changes"] or name == AGENT:
        return
    with where_possible():
        if client.samples(name, most=1, state="labelled"):
            from edgefleet.samples.sites import compare_sites

            for old in client.replaced_by(release, plan["select"], plan["group"]):
                compare_sites(client, f"{name}:{old}", release, progress=tell)
