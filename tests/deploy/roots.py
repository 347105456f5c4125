"""Root file systems that Buildah makes from the Dockerfile, with no engine and no registry.

The images that it starts from have stand-ins: a new minimal Debian, and Syft's own program.
"""

import json
import ssl
from pathlib import Path
from typing import NamedTuple

from tests.deploy.files import stages
from tests.support.checkout import PROJECT
from tests.support.processes import call

# This machine's authorities, in case its package registries are behind one of its own.
_TRUSTED = "/usr/local/share/trusted.pem"


class Root(NamedTuple):
    path: Path
    config: dict  # As an image has it.


class Roots:
    def __init__(self, folder, tool):
        self._folder, self._made = folder, {}
        self._buildah = [tool("buildah"), "--root", folder / "store", "--runroot", folder / "run"]
        self._buildah += ["--storage-driver=overlay"]
        self._debian, self._syft = stages()["base"][0], stages()["syft"][0]
        syft = tool("syft")  # Before anything is mounted that a skip would leave behind.
        call([tool("mmdebstrap"), "--variant=minbase", "bookworm", folder / "debian.tar"])
        self._stand_in(
            self._debian,
            {folder / "debian.tar": "/", ssl.get_default_verify_paths().cafile: _TRUSTED},
            PATH="/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            SSL_CERT_FILE=_TRUSTED,
            PIP_CERT=_TRUSTED,
        )
        self._stand_in(self._syft, {syft: "/syft"})

    def __getitem__(self, image):
        """By a name such as `edgefleet-server:0.2.0`. Each is made when it is first asked for."""
        name = image.partition(":")[0]
        if name not in self._made:
            what = ["--target", name.removeprefix("edgefleet-"), PROJECT]
            if name == "postgres":
                what = ["--from", self._debian, Path(__file__).with_name("postgres")]
            # Not --layers: Buildah 1.28 mounts a cached stage without its last layer.
            options = "--isolation=chroot --pull-never --format=docker"
            self._run("build", *options.split(), "--tag", name, *what)
            config = json.loads(self._run("inspect", "--type=image", name))["Docker"]["config"]
            path = self._run("mount", self._run("from", "--pull-never", name))
            self._made[name] = Root(Path(path), config)
        return self._made[name]

    def close(self):
        self._run("rm", "--all")
        self._run("rmi", "--all", "--force")

    def _stand_in(self, image, files, **variables):
        draft = self._run("from", "scratch")
        for source, place in files.items():
            self._run("add", draft, Path(source).resolve(), place)
        self._run("config", *(f"--env={name}={it}" for name, it in variables.items()), draft)
        self._run("commit", "--rm", "--format=docker", draft, image)

    def _run(self, *arguments):
        return call(self._buildah, *arguments).stdout.strip()
