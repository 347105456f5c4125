"""Gets and renews the device's certificate over HTTPS. The private key never leaves the device."""

import base64
import http.client
import re
import socket
import ssl
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from edgefleet_agent.decisions.device_state import enrolled_again
from edgefleet_agent.hello import make_hello, with_protection
from edgefleet_agent.state.identity import (
    Identity,
    Keystore,
    as_stored,
    identity_record,
    is_enrolled,
    trust_record,
    with_key,
)
from edgefleet_agent.state.journal import state_record
from edgefleet_agent.state.sealing.models import SealedModels
from edgefleet_agent.state.sealing.protection import describe
from edgefleet_agent.state.sealing.vault import Vault
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota import enrolment
from edgefleet_ota.enrolment import Authorities, Credentials, EnrolRequest, JoinToken, RenewRequest
from edgefleet_ota.errors import TransferError, UntrustedError
from edgefleet_ota.formats import NAME_RULE, Name, decode, digest_of
from edgefleet_ota.messages import LABELS_RULE, Labels
from edgefleet_ota.pem_keys import load_private_key
from edgefleet_ota.tls import client_context, fingerprint
from edgefleet_ota.trust.client import Trust, following_roots, with_roots
from edgefleet_targets.capabilities import Capabilities

TIMEOUT_SECONDS = 20


def begin(
    folder: Path,
    token: JoinToken,
    name: str | None,
    labels: dict[str, str],
    capabilities: Capabilities,
    vault: Vault | None = None,
) -> EnrolRequest:
    """Make the request to enrol. The key is saved first, so a repeat is the same device.

    With no `name` it asks for the host's, to which the server adds a suffix if that is taken.
    """
    is_chosen, name = bool(name), name or host_name()
    _check(name, Name, f"The name {name!r} is not allowed. Use {NAME_RULE}.")
    _check(labels, Labels, LABELS_RULE)
    record, vault = identity_record(folder), vault or Vault(folder)
    earlier = record.load()
    if earlier and is_enrolled(folder):
        raise EdgefleetError(
            f"{folder} is already enrolled as {earlier.name}. Use another --state folder."
        )
    key = with_key(earlier, vault).key if earlier else _new_key()
    record.save(as_stored(identity := Identity(name=name, labels=labels, key=key), vault))
    if not state_record(folder).exists:  # It has never run, and so has nothing else to seal.
        vault.note_converted(vault.is_sealing)
    sealed, hello = SealedModels(folder, vault), make_hello(name, labels, capabilities)
    hello = with_protection(hello, describe(sealed), can_seal_models=sealed.is_able)
    return EnrolRequest(
        token.secret, _csr(identity), hello, token.root_version, rename_if_taken=not is_chosen
    )


def host_name() -> str:
    """This machine's name, as far as a device's name can hold it."""
    return re.sub(r"[^A-Za-z0-9._+-]+", "-", socket.gethostname()).strip("._+-")[:64] or "device"


def submit(token: JoinToken, request: EnrolRequest, proxy: str | None = None) -> Credentials:
    # Nothing secret is sent until the server has shown a certificate from the token's CA.
    unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
    offered = decode(
        _call(token.url, enrolment.AUTHORITIES_PATH, unchecked, proxy), Authorities, "reply"
    )
    ours = [
        pem for pem in offered.certificates if _fingerprint_or_none(pem) == token.authority_sha256
    ]
    if not ours:
        raise UntrustedError(f"The server at {token.url} is not the one that made this token.")
    reply = _call(token.url, enrolment.ENROLL_PATH, client_context(ours[0]), proxy, request)
    return decode(reply, Credentials, "reply")


def finish(
    folder: Path,
    token: JoinToken,
    credentials: Credentials,
    vault: Vault | None = None,
    *,
    share_inputs: bool = False,
) -> Identity:
    vault = vault or Vault(folder)
    roots = [root.encode() for root in credentials.roots]
    if not roots or digest_of(roots[0]) != token.root_sha256:
        raise UntrustedError("The reply does not come from the fleet that made this token.")
    trust = with_roots(Trust(credentials.roots[0]), roots[1:])
    identity = identity_record(folder).load()
    if identity is None or identity.device:
        raise InputError(f"{folder} is not waiting for a reply. Write a request from it first.")
    _check_certificate(credentials.certificate, with_key(identity, vault), trust)
    identity = msgspec.structs.replace(
        identity,
        name=credentials.name or identity.name,
        device=credentials.device,
        certificate=credentials.certificate,
        share_inputs=share_inputs,
    )
    if (earlier := state_record(folder).load()) and earlier.serial != (0, 0):
        state_record(folder).save(enrolled_again(earlier))
    trust_record(folder).save(trust)
    # Last, because it marks the device as enrolled.
    identity_record(folder).save(as_stored(identity, vault))
    return identity


def renew(keystore: Keystore, proxy: str | None) -> None:
    """Get a new certificate and any newer roots, which may name a new CA or broker."""
    identity, trust = keystore.identity, keystore.trust
    request = RenewRequest(identity.device, _csr(identity), trust.root_version)
    tls = client_context(trust.fleet.authority)
    reply = _call(trust.fleet.endpoints.enrolment, enrolment.RENEW_PATH, tls, proxy, request)
    credentials = decode(reply, Credentials, "reply")
    roots = [root.encode() for root in credentials.roots]
    trust = keystore.update_trust(
        lambda held: following_roots(held, roots[1 + held.root_version - request.root_version :])
    )
    _check_certificate(credentials.certificate, identity, trust)
    keystore.set_certificate(credentials.certificate)


def _call(
    url: str, path: str, tls: ssl.SSLContext, proxy: str | None, body: object = None
) -> bytes:
    try:
        with closing(_connection(urlsplit(url).netloc, tls, proxy)) as link:
            link.request(
                "POST" if body else "GET", path, msgspec.json.encode(body) if body else None
            )
            response = link.getresponse()
            data = response.read(enrolment.MAX_REPLY_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise TransferError(f"Cannot reach the fleet server at {url}: {error}") from error
    if response.status != 200:
        raise EdgefleetError(f"The server refused. {enrolment.refusal_message(data)}")
    return data


def _connection(host: str, tls: ssl.SSLContext, proxy: str | None) -> http.client.HTTPSConnection:
    through = urlsplit(proxy or f"//{host}")
    first_hop = through.netloc.rpartition("@")[2]
    link = http.client.HTTPSConnection(first_hop, timeout=TIMEOUT_SECONDS, context=tls)
    if proxy:
        login = base64.b64encode(
            unquote(f"{through.username}:{through.password}").encode()
        ).decode()
        headers = {"Proxy-Authorization": f"Basic {login}"} if through.username else {}
        link.set_tunnel(host, headers=headers)
    return link


def _check(value: object, kind: object, message: str) -> None:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise InputError(message) from None


def _check_certificate(certificate: str, identity: Identity, trust: Trust) -> None:
    try:
        client_context(trust.fleet.authority, (certificate, identity.key))
    except ssl.SSLError as error:
        raise UntrustedError(
            "The certificate in the reply is not for this device's key."
        ) from error


def _fingerprint_or_none(certificate: str) -> str | None:
    try:
        return fingerprint(certificate)
    except ValueError:
        return None


def _new_key() -> str:
    key = ec.generate_private_key(ec.SECP256R1())
    form = serialization.PrivateFormat.PKCS8
    return key.private_bytes(
        serialization.Encoding.PEM, form, serialization.NoEncryption()
    ).decode()


def _csr(identity: Identity) -> str:
    key = load_private_key(identity.key)
    request = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    return request.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()
