"""Takes simulated devices out of their fleet."""

from collections.abc import Iterable
from pathlib import Path

import httpx
import msgspec

from edgefleet_agent.state.identity import identity_record, trust_record
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota import leaving
from edgefleet_ota.enrolment import refusal_message
from edgefleet_ota.tls import client_context

TIMEOUT_SECONDS = 60


def leave(folders: Iterable[Path]) -> None:
    """Those that never finished enrolling are passed over."""
    identities = ((it, identity_record(it).load()) for it in folders if it.exists())
    enrolled = [(folder, it) for folder, it in identities if it and it.device]
    if not enrolled or not (trust := trust_record(enrolled[0][0]).load()):
        return
    url, tls = trust.fleet.endpoints.enrolment, client_context(trust.fleet.authority)
    with httpx.Client(base_url=url, verify=tls, trust_env=False, timeout=TIMEOUT_SECONDS) as http:
        for at in range(0, len(enrolled), leaving.MOST_AT_ONCE):
            some = enrolled[at : at + leaving.MOST_AT_ONCE]
            signatures = {it.device: leaving.sign(it.device, it.key) for _, it in some}
            body = msgspec.json.encode(leaving.LeaveRequest(signatures))
            try:
                reply = http.post(leaving.LEAVE_PATH, content=body)
            except httpx.TransportError as error:
                raise EdgefleetError(f"Cannot reach the server at {url}: {error}.") from error
            if not reply.is_success:
                raise EdgefleetError(f"The server refused. {refusal_message(reply.content)}")
