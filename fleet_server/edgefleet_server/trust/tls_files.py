"""The certificates that the server and its broker show, as files that a broker can read."""

from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from edgefleet_common.durable import make_folder, write_durably
from edgefleet_common.listen import LOOPBACK
from edgefleet_ota.topics import SERVER_ID
from edgefleet_ota.trust.client import Trust
from edgefleet_server.fleet import Work
from edgefleet_server.settings import Settings, host_of
from edgefleet_server.trust import authority, certificates, repository

_SERVER_NAME = "Edgefleet server"


@dataclass(frozen=True)
class TlsFiles:
    folder: Path

    @classmethod
    def of(cls, data: Path) -> "TlsFiles":
        return cls(data / "tls")

    @property
    def authority(self) -> Path:
        return self.folder / "ca.pem"

    @property
    def server(self) -> Path:
        """The server's key and chain, in one file so that they are replaced together."""
        return self.folder / "server.pem"

    @property
    def client(self) -> Path:
        """The key and certificate that the server shows as a client of the broker."""
        return self.folder / "client.pem"

    def client_of(self, name: str) -> Path:
        """Returns the client file for a replica's name."""
        return self.client if name == SERVER_ID else self.folder / f"client-{name}.pem"

    def refresh(self, work: Work, settings: Settings) -> bool:
        """Writes the files if they are missing, ageing or outdated. Returns whether it did."""
        current, hosts = repository.trust(work).fleet.authority, _hosts(work, settings)
        clients = {name: self.client_of(name) for name in settings.client_names}
        if self._are_good([self.server, *clients.values()], current, hosts, work.now):
            return False
        make_folder(self.folder, 0o700)
        for stale in set(self.folder.glob("client-*.pem")) - set(clients.values()):
            stale.unlink()
        issuer = authority.issuer(work, current)
        chain = "".join(row.endorsement or "" for row in authority.chain_of(work, current))
        write_durably(self.authority, current.encode())
        for path, name, names, rest in (
            *((path, name, [], "") for name, path in clients.items()),
            (self.server, _SERVER_NAME, hosts, chain),  # Last, because it is the one checked.
        ):
            key = certificates.new_key()
            text = issuer.certify(name, key.public_key(), work.now, names) + rest
            write_durably(path, text.encode() + certificates.private_pem(key), private=True)
        return True

    def _are_good(self, paths: list[Path], current: str, hosts: list[str], now: float) -> bool:
        if not all(path.exists() for path in (self.authority, *paths)):
            return False
        text = self.server.read_text()
        if certificates.certified_key(text, _SERVER_NAME, current) is None:
            return False
        names = certificates.load(text).extensions.get_extension_for_class(
            x509.SubjectAlternativeName
        )
        fresh = not certificates.is_due(certificates.expiry(text), now)
        return fresh and [str(name.value) for name in names.value] == hosts


def _hosts(work: Work, settings: Settings) -> list[str]:
    """Lists every host name that devices were ever given, as some may still use an old one."""
    listed = [Trust(root).fleet.endpoints for root in repository.roots_from(work, 1)]
    urls = [url for it in (*listed, settings.endpoints) for url in (*it.brokers, it.enrolment)]
    return sorted({"localhost", LOOPBACK, *map(host_of, (*urls, settings.broker_url))})
