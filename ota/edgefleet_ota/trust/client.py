"""A device's view of the TUF repository. It does no disk I/O, and reads no clock.

python-tuf's `Updater` reads the system clock and writes without fsync, and a device can afford
neither. So this module drives the set of rules beneath it, which takes the time as a value.

A refresh yields the trust after each step. Store each, so that a later step's failure cannot make
the device forget a version that it has seen.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from functools import cached_property

import msgspec
from msgspec.structs import replace

from edgefleet_common.imports import hidden
from edgefleet_ota.errors import NotFoundError, RejectedError, UnsignedReleaseError, UntrustedError
from edgefleet_ota.formats import FORMAT, decode
from edgefleet_ota.transfer import names
from edgefleet_ota.transfer.source import Source, read_all
from edgefleet_ota.trust.envelope import Envelope, Time, open_envelope
from edgefleet_ota.trust.fleet import FleetInfo, fleet_of, root_fingerprint

# Where boto3 is installed, TUF loads it for a signer that we do not use: a third of a start.
with hidden("boto3"):
    from tuf.api.exceptions import BadVersionNumberError, EqualVersionNumberError, RepositoryError
    from tuf.api.metadata import Metadata, Root, TargetFile, Targets
    from tuf.ngclient._internal.trusted_metadata_set import TrustedMetadataSet
    from tuf.ngclient.config import EnvelopeType

MAX_METADATA_BYTES = 512 * 1024
MAX_TARGETS_BYTES = 16 * 2**20
MAX_ROTATIONS = 1024


class Trust(msgspec.Struct, frozen=True, dict=True):
    """The newest metadata that has been verified. It is what stops a replay, so store it."""

    root: str
    timestamp: str = ""
    snapshot: str = ""
    targets: str = ""
    time: int = 0  # The latest signed time.
    format: int = FORMAT

    @cached_property
    def fleet(self) -> FleetInfo:
        return fleet_of(self._root)

    @property
    def root_version(self) -> int:
        return self._root.version

    @property
    def root_id(self) -> tuple[int, str]:
        return self.root_version, root_fingerprint(self.root.encode())

    @cached_property
    def _root(self) -> Root:
        return Metadata[Root].from_bytes(self.root.encode()).signed

    def signed_manifest(self, path: str, sha256: str) -> TargetFile:
        listed = Metadata[Targets].from_bytes(self.targets.encode()).signed.targets.get(path)
        if listed is None or listed.hashes.get("sha256") != sha256:
            raise UnsignedReleaseError(f"The release key has not signed this {path}.")
        return listed


def following_roots(trust: Trust, newer: Iterable[bytes]) -> Iterator[Trust]:
    """Follows a chain of roots, each signed by the keys of the one before."""
    with _untrusted():
        rules = _rules(trust)
        for root in newer:
            rules.update_root(root)
            yield (trust := replace(trust, root=root.decode()))


def with_roots(trust: Trust, newer: Iterable[bytes]) -> Trust:
    return [trust, *following_roots(trust, newer)][-1]


def refresh_root(trust: Trust, source: Source) -> Iterator[Trust]:
    def newer() -> Iterator[bytes]:
        for version in range(trust.root_version + 1, trust.root_version + MAX_ROTATIONS):
            try:
                yield read_all(source, names.metadata("root", version), MAX_METADATA_BYTES)
            except NotFoundError:
                return

    return following_roots(trust, newer())


def ask_time(trust: Trust, source: Source) -> int:
    nonce = secrets.token_hex(16)
    reply = read_all(source, names.time(nonce), MAX_METADATA_BYTES)
    try:
        told = open_envelope(decode(reply, Envelope, "time"), trust.fleet, Time)
    except RejectedError as error:
        raise UntrustedError(str(error)) from error
    if told.nonce != nonce:
        raise UntrustedError("The server's time is a replay of an earlier reply.")
    return told.now


def refresh_targets(
    trust: Trust, source: Source, now: int, on_older: Callable[[str], None]
) -> Iterator[Trust]:
    """Brings the list of signed releases up to date. All metadata must be unexpired at `now`.

    A timestamp that is older than the one held is passed over, and `on_older` is told how.
    """
    with _untrusted():
        rules = _rules(trust)
        rules.reference_time = datetime.fromtimestamp(now, timezone.utc)
        with suppress(RepositoryError):  # Even expired, it sets the lowest version to accept.
            rules.update_timestamp(trust.timestamp.encode())
        timestamp = read_all(source, names.metadata("timestamp"), MAX_METADATA_BYTES)
        try:
            rules.update_timestamp(timestamp)
        except BadVersionNumberError as error:  # The next step refuses ours if it has expired.
            if not isinstance(error, EqualVersionNumberError):
                on_older(str(error))
        else:
            yield (trust := replace(trust, timestamp=timestamp.decode()))

        try:
            rules.update_snapshot(trust.snapshot.encode(), trusted=True)
        except RepositoryError:
            name = names.metadata("snapshot", rules.timestamp.snapshot_meta.version)
            rules.update_snapshot(snapshot := read_all(source, name, MAX_METADATA_BYTES))
            yield (trust := replace(trust, snapshot=snapshot.decode()))

        targets = trust.targets.encode()
        try:
            rules.update_targets(targets)
        except RepositoryError:
            name = names.metadata("targets", rules.snapshot.meta["targets.json"].version)
            rules.update_targets(targets := read_all(source, name, MAX_TARGETS_BYTES))
    yield replace(trust, targets=targets.decode(), time=now)


def _rules(trust: Trust) -> TrustedMetadataSet:
    return TrustedMetadataSet(trust.root.encode(), EnvelopeType.METADATA)


@contextmanager
def _untrusted() -> Iterator[None]:
    try:
        yield
    except RepositoryError as error:
        raise UntrustedError(f"The repository's metadata cannot be trusted: {error}.") from error
