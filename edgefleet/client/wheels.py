"""The wheels that the installer takes to new boards."""

from collections.abc import Callable
from pathlib import Path

from edgefleet.client.http import Api, Document
from edgefleet_common.durable import AnyPath
from edgefleet_common.errors import InputError
from edgefleet_ota.wheels import wheel_files


class Wheels(Api):
    def add_wheels(
        self, *paths: AnyPath, progress: Callable[[str], None] = lambda file: None
    ) -> list[Document]:
        """Upload wheels, or folders of them. Edgefleet's own go last, as they turn the line on."""
        if not (files := wheel_files(map(Path, paths))):
            raise InputError("There is no wheel there. Make some with `make wheels`.")
        added = []
        for path in sorted(files, key=lambda it: it.name.startswith("edgefleet-")):
            progress(path.name)
            with path.open("rb") as file:
                added.append(dict(self._call("PUT", "wheels", path.name, content=file)))
        return added

    def wheels(self) -> list[Document]:
        return self._list("wheels")

    def remove_wheel(self, file: str) -> None:
        self._call("DELETE", "wheels", file)
