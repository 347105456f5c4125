"""Publishing, exporting and withdrawing releases."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import msgspec

from edgefleet.client.http import Document, given, pairs, split_release
from edgefleet.client.keys import Keys
from edgefleet_common.durable import AnyPath, replacing
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.agent_release import parse_any_manifest
from edgefleet_ota.build_figures import REPORT_FILE
from edgefleet_ota.comparison import Comparison
from edgefleet_ota.comparison.sites import FieldScores
from edgefleet_ota.errors import TamperedError
from edgefleet_ota.formats import digest_of, digest_of_file
from edgefleet_ota.manifest import Manifest, manifest_path
from edgefleet_ota.release import RESERVE_FOLDER, read_manifests, read_reserve, verify_file
from edgefleet_ota.trust.fleet import target_path
from edgefleet_ota.trust.signing import list_manifests, unlist_release


class Releases(Keys):
    def publish(
        self,
        folder: AnyPath,
        *,
        keys: Sequence[AnyPath] = (),
        passphrase: str | None = None,
        restriction: Mapping[str, Sequence[str]] | None = None,
        progress: Callable[[str], None] = lambda path: None,
    ) -> Document:
        """Upload what the server lacks, and have it signed. `keys` holds an offline release key."""
        folder, manifests, uploads = Path(folder), {}, {}
        found = [(Path(), *it) for it in read_manifests(folder).items()]
        if (reserve := read_reserve(folder, found[0][2])) and not self._has_reserve(reserve):
            found.append((Path(RESERVE_FOLDER), reserve.target.name, reserve))
        for inner, target, manifest in found:
            data = (folder / inner / manifest.path).read_bytes()
            manifests[target_path(manifest.name, manifest.version, target)] = data
            uploads[digest_of(data)] = str(inner / manifest.path)
            for file in manifest.published_files:
                try:
                    verify_file(folder / inner, file)
                except TamperedError as error:
                    raise InputError(f"{error} Build the release again.") from error
                uploads[file.sha256] = str(inner / file.path)
        report = digest_of_file(folder / REPORT_FILE) if (folder / REPORT_FILE).exists() else None
        for sha256, path in (uploads | ({report: REPORT_FILE} if report else {})).items():
            progress(path)
            self._upload(folder / path, sha256)
        signed = (
            self._next_targets(keys, passphrase, lambda it: list_manifests(it, manifests))
            if keys
            else None
        )
        body = given(
            manifests=list(map(digest_of, manifests.values())),
            report=report,
            targets=signed,
            restriction=restriction,
        )
        return dict(self._call("POST", "releases", json=body))

    def _has_reserve(self, manifest: Manifest) -> bool:
        """A release keeps its first, which a build on another machine would not repeat exactly."""
        try:
            return bool(self.release(f"{manifest.name}:{manifest.version}").get("reserve"))
        except EdgefleetError as error:
            if error.code != "unknown":
                raise
            return False

    def releases(self) -> list[Document]:
        return self._list("releases")

    def release(self, release: str) -> Document:
        return dict(self._call("GET", "releases", *split_release(release)))

    def timings(self, release: str) -> list[Document]:
        """How fast each artifact was on each kind of hardware, and which one that kind gets."""
        return list(self._call("GET", "releases", *split_release(release), "timings"))

    def compare_releases(self, old: str, new: str) -> Document:
        """Show how two releases of one model differ. Give each as NAME:VERSION."""
        (name, was), (other, now) = split_release(old), split_release(new)
        if name != other:
            raise InputError(f"{old} and {new} are releases of different models.")
        return dict(self._call("GET", "releases", name, now, "comparisons", was))

    def keep_comparison(self, model: str, found: Comparison) -> Document:
        """Give the server what `edgefleet.compare_releases` found, once both are published."""
        path = ("releases", model, found.new, "comparisons", found.old)
        return dict(self._call("PUT", *path, json=msgspec.to_builtins(found)))

    def keep_site_scores(self, old: str, new: str, found: FieldScores) -> Document:
        """Give the server how two releases did at each site. See `edgefleet.compare_sites`."""
        path = ("releases", *split_release(new), "comparisons", split_release(old)[1], "sites")
        return dict(self._call("PUT", *path, json=msgspec.to_builtins(found)))

    def model_task(self, model: str) -> Document:
        """The task, the kind of input and the classes of a model's newest release."""
        return dict(self._call("GET", "models", model, "task"))

    def replaced_by(
        self, release: str, select: Mapping[str, str] | None = None, group: str | None = None
    ) -> list[str]:
        """List the versions that a release, published or not, would be compared with."""
        params = given(select=pairs(select), group=group)
        return list(
            self._call("GET", "releases", *split_release(release), "replaces", params=params)
        )

    def download(self, release: str, out: AnyPath, targets: Collection[str] | None = None) -> None:
        """Download artifacts into a release's folder. Files that are there already are kept."""
        for artifact in self.release(release)["artifacts"]:
            if targets is None or artifact["target"] in targets:
                path = Path(out, manifest_path(artifact["target"]))
                self._download(artifact["manifest"], path)
                for file in parse_any_manifest(path.read_bytes()).published_files:
                    self._download(file.sha256, Path(out, file.path))

    def withdraw(
        self, release: str, *, keys: Sequence[AnyPath] = (), passphrase: str | None = None
    ) -> Document:
        """Take a release off devices for good. With the release key it also loses its signature."""
        name, version = split_release(release)
        signed = (
            self._next_targets(keys, passphrase, lambda it: unlist_release(it, name, version))
            if keys
            else None
        )
        return dict(
            self._call("POST", "releases", name, version, "withdraw", json=given(targets=signed))
        )

    def restrict(self, release: str, restriction: Mapping[str, Sequence[str]]) -> Document:
        """Restrict a model, in every version. `release` is its name, or any of its releases.

        A device's operator-set label, for each key, must have one of the values. `{}` lifts it.
        """
        path = ("releases", *split_release(release)) if ":" in release else ("models", release)
        return dict(self._call("PUT", *path, "restriction", json={"restriction": restriction}))

    def collect(
        self, *, older_than_seconds: float | None = None, dry_run: bool = False
    ) -> Document:
        """Delete the releases that no device runs, may go back to, or may yet be sent."""
        body = given(older_than_seconds=older_than_seconds, dry_run=dry_run)
        return dict(self._call("POST", "collections", json=body))

    def export(
        self,
        release: str,
        out: AnyPath,
        *,
        select: Mapping[str, str] | None = None,
        group: str | None = None,
        valid_seconds: float | None = None,
        min_agreement: float | None = None,
        accept_changes: bool = False,
        accept_size: bool = False,
        limits: Mapping[str, float] | None = None,
        unencrypted: bool = False,
    ) -> Document:
        """Write an offline bundle for the enrolled devices, or those that `select` matches.

        Only they can read it, unless it is `unencrypted`, as agents of 0.1.0 need.
        """
        name, version = split_release(release)
        body = given(
            select=select,
            group=group,
            valid_seconds=valid_seconds,
            min_agreement=min_agreement,
            accept_changes=accept_changes,
            accept_size=accept_size,
            limits=limits,
            unencrypted=unencrypted,
        )
        with (
            replacing(Path(out)) as file,
            self._stream("POST", "releases", name, version, "bundle", json=body) as response,
        ):
            file.writelines(response.iter_bytes())
            sizes = {"bytes": file.tell(), "devices": int(response.headers["Edgefleet-Devices"])}
            sizes["held"] = int(response.headers.get("Edgefleet-Held", 0))
        return {
            "name": name,
            "version": version,
            "file": str(out),
            "encrypted": not unencrypted,
            **sizes,
        }

    def _download(self, sha256: str, path: Path) -> None:
        if path.is_file() and digest_of_file(path) == sha256:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file, self._stream("GET", "files", sha256) as response:
            file.writelines(response.iter_bytes())
        if digest_of_file(path) != sha256:
            raise TamperedError(f"The server's copy of {path.name} is damaged. Publish it again.")

    def _upload(self, path: Path, sha256: str) -> None:
        with self._stream("HEAD", "files", sha256) as response:
            if response.is_success:
                return
            if response.status_code != 404:
                self.releases()  # A refused HEAD has no body to say why. This one does.
        with path.open("rb") as file:
            self._call("PUT", "files", sha256, content=file)
