"""Pushes and pulls a release as an OCI artifact. Each file is a layer, titled with its path."""

import hashlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from edgefleet.exchange import new_folder
from edgefleet.exchange.registry import Repository, open_repository, parse_reference
from edgefleet_common.durable import AnyPath
from edgefleet_common.errors import EdgefleetError, InputError, TooLargeError
from edgefleet_ota.build_figures import REPORT_FILE
from edgefleet_ota.errors import TamperedError
from edgefleet_ota.formats import BLOCK_BYTES, digest_of
from edgefleet_ota.manifest import MAX_FILE_BYTES, File
from edgefleet_ota.release import describe_file, read_manifests, verify_file

MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
RELEASE_TYPE = "application/vnd.edgefleet.release.v1"
CONFIG_TYPE = "application/vnd.edgefleet.release.config.v1+json"
TITLE = "org.opencontainers.image.title"
MAX_MANIFEST_BYTES = 4 * 2**20


@dataclass(frozen=True)
class StoredRelease:
    """A release in a registry."""

    name: str
    version: str
    reference: str  # With the digest, so it names these bytes for good.


class _Blob(msgspec.Struct, rename="camel", omit_defaults=True):
    media_type: str
    digest: str
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_FILE_BYTES)]
    annotations: dict[str, str] = {}


class _Manifest(msgspec.Struct, rename="camel"):
    config: _Blob
    layers: list[_Blob]
    schema_version: int = 2
    media_type: str = MANIFEST_TYPE
    artifact_type: str = RELEASE_TYPE


def push_release(
    release: AnyPath,
    reference: str,
    *,
    plain_http: bool = False,
    progress: Callable[[str], None] = lambda path: None,
) -> StoredRelease:
    """Pushes a release.

    The default tag is its version. Files that the registry has are not sent.
    """
    place, tag, digest = parse_reference(reference)
    if digest:
        raise InputError("Push to a tag. The digest follows from the release.")
    name, version, files = _checked_files(folder := Path(release))
    tag = tag or version.replace("+", "_")
    with open_repository(place, plain_http) as repository, tempfile.TemporaryDirectory() as scratch:

        def upload(root: Path, file: File, kind: str, **more: Any) -> _Blob:
            progress(file.path)
            blob = _Blob(kind, f"sha256:{file.sha256}", file.size, **more)
            layer = msgspec.to_builtins(blob)
            repository.upload_blob(root / file.path, repository.container, layer).raise_for_status()
            return blob

        about = {"name": name, "version": version}
        Path(scratch, "config.json").write_bytes(msgspec.json.encode(about))
        config = upload(Path(scratch), describe_file(Path(scratch), "config.json"), CONFIG_TYPE)
        plain = "application/octet-stream"
        layers = [upload(folder, it, plain, annotations={TITLE: it.path}) for it in files]
        body = msgspec.json.encode(_Manifest(config, layers))
        headers = {"Content-Type": MANIFEST_TYPE}
        repository.manifest(tag, "PUT", data=body, headers=headers).raise_for_status()
    return StoredRelease(name, version, f"{place}:{tag}@sha256:{digest_of(body)}")


def pull_release(
    reference: str,
    out: AnyPath,
    *,
    plain_http: bool = False,
    progress: Callable[[str], None] = lambda path: None,
) -> StoredRelease:
    """Pulls a release into `out`.

    `out` appears only if each file has the hash that the registry and the release give it.
    """
    place, tag, digest = parse_reference(reference)
    if not (wanted := digest or tag):
        raise InputError(f"Name a tag or a digest, as {place}:1.0.0.")
    with new_folder(Path(out)) as folder:
        with open_repository(place, plain_http) as repository:
            files, found = _read_manifest(repository, wanted, digest)
            for file in files:
                progress(file.path)
                _download(repository, file, folder / file.path)
        name, version, _ = _checked_files(folder)
    return StoredRelease(name, version, f"{place}{f':{tag}' if tag else ''}@{found}")


def _checked_files(folder: Path) -> tuple[str, str, list[File]]:
    manifests = list(read_manifests(folder).values())
    files = {file.path: file for manifest in manifests for file in manifest.published_files}
    for file in files.values():
        verify_file(folder, file)
    others = [it.path for it in manifests]
    if (folder / REPORT_FILE).is_file():  # Not the report's page, which shows the user's samples.
        others.append(REPORT_FILE)
    files |= {path: describe_file(folder, path) for path in others}
    return manifests[0].name, manifests[0].version, [files[path] for path in sorted(files)]


def _read_manifest(repository: Repository, name: str, digest: str | None) -> tuple[list[File], str]:
    response = repository.manifest(name, "GET", headers={"Accept": MANIFEST_TYPE})
    response.raise_for_status()
    body = response.raw.read(MAX_MANIFEST_BYTES + 1, decode_content=True)
    if len(body) > MAX_MANIFEST_BYTES:
        raise TooLargeError("The registry's manifest is past the limit of 4 MiB.")
    found = f"sha256:{digest_of(body)}"
    if found != (digest or response.headers.get("Docker-Content-Digest", found)):
        raise TamperedError("The registry's manifest differs from its digest.")
    try:
        manifest = msgspec.json.decode(body, type=_Manifest)
        described = [
            {"path": it.annotations.get(TITLE), "sha256": it.digest[7:], "size": it.size}
            for it in manifest.layers
        ]
        if manifest.config.media_type == CONFIG_TYPE:
            return msgspec.convert(described, list[File]), found  # Which keeps paths in the folder.
        problem = f"its type is {manifest.config.media_type!r}"
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        problem = str(error)
    raise EdgefleetError(f"That is not a release that this Edgefleet reads: {problem}.")


def _download(repository: Repository, file: File, path: Path) -> None:
    response = repository.get_blob(repository.container, f"sha256:{file.sha256}", stream=True)
    response.raise_for_status()
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with response, path.open("wb") as out:
        for block in response.iter_content(BLOCK_BYTES):
            digest.update(block)
            out.write(block)
            if out.tell() > file.size:
                break
    if digest.hexdigest() != file.sha256:
        raise TamperedError(f"{file.path} differs from its hash in the registry's manifest.")
