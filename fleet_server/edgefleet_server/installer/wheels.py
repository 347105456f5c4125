"""The wheels that new boards install from, as plain files in the server's folder."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from packaging.utils import parse_wheel_filename
from pydantic import BaseModel

from edgefleet_common.durable import make_folder, move_durably
from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_ota.errors import MalformedError
from edgefleet_ota.wheels import fits, read_wheel
from edgefleet_server.errors import UnknownError

FOLDER = "wheels"
MAX_WHEELS = 1000
MAX_WHEEL_BYTES = 2 * 2**30


class WheelView(BaseModel):
    file: str
    name: str
    version: str
    bytes: int


class Wheels:
    def __init__(self, data: Path) -> None:
        self._folder = data / FOLDER

    def listing(self) -> list[WheelView]:
        """Lists them by name, and then from the oldest version to the newest."""
        found = []
        for path in self._folder.glob("*.whl"):
            with suppress(InputError, FileNotFoundError):
                found.append(_describe(self._path(path.name)))
        return sorted(found, key=lambda it: (*parse_wheel_filename(it.file)[:3], it.file))

    def for_platform(self, python: str, architecture: str) -> list[WheelView]:
        wheels = self.listing()
        return [it for it in wheels if fits(parse_wheel_filename(it.file)[3], python, architecture)]

    def has_agent(self) -> bool:
        return any(self._folder.glob("edgefleet-*.whl"))

    def find(self, file: str) -> Path:
        if not (path := self._path(file)).is_file():
            raise UnknownError(f"There is no wheel {file}. See `edgefleet wheel list`.")
        return path

    @contextmanager
    def draft(self, file: str) -> Iterator[Path]:
        """Yields a path to upload to. It is deleted unless it is kept within the block."""
        if not self._path(file).exists() and len(self.listing()) >= MAX_WHEELS:
            raise TooLargeError(f"A server holds at most {MAX_WHEELS} wheels. Remove some.")
        make_folder(self._folder, 0o700)
        draft = self._folder / f".{secrets.token_hex(8)}.draft"
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    def check(self, draft: Path, file: str) -> None:
        try:
            wheel = read_wheel(draft)
        except MalformedError as error:
            reason = str(error).replace(draft.name, file)
            raise InputError(f"{reason} Build or download it again.") from error
        if (wheel.name, wheel.version) != parse_wheel_filename(file)[:2]:
            raise InputError(f"{file} holds {wheel.name} {wheel.version}. Give it its own name.")

    def keep(self, draft: Path, file: str) -> WheelView:
        move_durably(draft, path := self._path(file))
        return _describe(path)

    def _path(self, file: str) -> Path:
        with suppress(ValueError):
            if re.fullmatch(r"\w[\w.+!-]{0,240}", file, re.ASCII) and parse_wheel_filename(file):
                return self._folder / file
        raise InputError(f"{file[:250]!r} is not a wheel's name, such as six-1.0-py3-none-any.whl.")


def _describe(path: Path) -> WheelView:
    name, version, *_ = parse_wheel_filename(path.name)
    return WheelView(file=path.name, name=name, version=str(version), bytes=path.stat().st_size)
