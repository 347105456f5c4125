"""Reads what a wheel says of itself, and unpacks it. Nothing in it runs, and no index is asked."""

import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile, ZipFile

from packaging.requirements import Requirement
from packaging.tags import Tag, compatible_tags, cpython_tags, parse_tag
from packaging.utils import canonicalize_name
from packaging.version import Version

from edgefleet_common.errors import InputError
from edgefleet_ota.errors import MalformedError

MAX_METADATA_BYTES = 4 * 2**20
_LINUX = re.compile(r"(?:linux|(?:many|musl)linux(?:\d+|_\d+_\d+))_(\w+)")


@dataclass(frozen=True)
class Wheel:
    path: Path
    name: str
    version: Version
    tags: frozenset[Tag]
    requirements: tuple[Requirement, ...]
    unpacked_bytes: int

    def unpack(self, folder: Path) -> None:
        """Unpack what can be imported. Scripts, headers and data files have no use here."""
        with _opened(self.path) as archive:
            for member in archive.infolist():
                if not member.is_dir() and (parts := _install_path(member.filename)):
                    (path := folder.joinpath(*parts)).parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(member) as source, path.open("wb") as out:
                        shutil.copyfileobj(source, out)
                    if member.external_attr >> 16 & 0o100:
                        path.chmod(0o755)


def read_wheel(path: Path) -> Wheel:
    with _opened(path) as archive:
        names = archive.namelist()
        for name in names:
            _install_path(name)
        about = {top for it in names if (top := it.partition("/")[0]).endswith(".dist-info")}
        if len(about) != 1:
            raise ValueError("it must have one .dist-info folder")
        metadata, wheel = (
            BytesHeaderParser().parsebytes(
                archive.open(f"{min(about)}/{it}").read(MAX_METADATA_BYTES)
            )
            for it in ("METADATA", "WHEEL")
        )
        return Wheel(
            path,
            canonicalize_name(str(metadata.get("Name", "")), validate=True),
            Version(str(metadata.get("Version", ""))),
            frozenset(tag for text in wheel.get_all("Tag", ()) for tag in parse_tag(str(text))),
            tuple(Requirement(str(text)) for text in metadata.get_all("Requires-Dist", ())),
            sum(member.file_size for member in archive.infolist()),
        )


def wheel_files(paths: Iterable[Path]) -> list[Path]:
    """The files that are named, and the wheels in the folders that are."""
    files = []
    for path in paths:
        if not path.exists():
            raise InputError(f"There is no file or folder {path}.")
        files += sorted(path.glob("[!.]*.whl")) if path.is_dir() else [path]
    return list(dict.fromkeys(it.resolve() for it in files))


def architecture_of(tag: Tag) -> str:
    return linux[1] if (linux := _LINUX.fullmatch(tag.platform)) else ""


def fits(tags: frozenset[Tag], interpreter: str, architecture: str) -> bool:
    """Whether a wheel's tags fit a platform. Only the device knows its C library."""
    python = (3, int(interpreter[3:]))
    platforms = ["any", *(it.platform for it in tags if architecture_of(it) == architecture)]
    native = cpython_tags(python, [interpreter], platforms)
    return not tags.isdisjoint([*native, *compatible_tags(python, interpreter, platforms)])


def _install_path(member: str) -> tuple[str, ...]:
    path = PurePosixPath(member)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise ValueError(f"{member[:100]!r} lies outside it")
    if not path.parts[0].endswith(".data"):
        return path.parts
    return path.parts[2:] if path.parts[1:2] in (("purelib",), ("platlib",)) else ()


@contextmanager
def _opened(path: Path) -> Iterator[ZipFile]:
    damaged = (BadZipFile, EOFError, KeyError, RuntimeError, ValueError, zlib.error)
    clashing = (FileExistsError, IsADirectoryError, NotADirectoryError)
    try:
        with ZipFile(path) as archive:
            yield archive
    except (*damaged, *clashing) as error:
        raise MalformedError(f"{path.name} is not a sound wheel: {error}.") from error
