"""The server's folder: who can read it, whether it has room, and what is swept from it."""

import os
import stat
import threading
from contextlib import closing, suppress

import httpx
import pytest

from edgefleet_ota.formats import digest_of
from edgefleet_server.maintenance import backup
from edgefleet_server.registry import file_cleanup, releases
from tests.support.clocks import pass_time
from tests.support.releases import MODEL, make_release
from tests.support.site import Site

DAY = 86_400


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def open_to_others(folder):
    return sorted(it.name for it in (folder, *folder.iterdir()) if it.stat().st_mode & 0o077)


def test_root_restores_into_a_services_folder_for_that_service(site, tmp_path, require):
    require(os.geteuid() == 0, "root")
    backup.back_up(site.data, tmp_path / "backup", unencrypted=True)
    (folder := tmp_path / "restored").mkdir()
    os.chown(folder, 990, 991)
    backup.restore(tmp_path / "backup", folder)
    assert {(it.stat().st_uid, it.stat().st_gid) for it in folder.rglob("*")} == {(990, 991)}


def test_a_folder_that_existed_is_closed_to_others_and_so_is_what_it_held(tmp_path, usual_umask):
    (tmp_path / "server").mkdir()
    with closing(Site(tmp_path)) as site:
        site.publish("1")
        assert (site.data / "fleet.db-wal").exists()
        assert open_to_others(site.data) == open_to_others(site.data / "files") == []
        site.stop()
        for path in (site.data, site.data / "files", site.data / "fleet.db"):
            path.chmod(0o755)  # As 0.1.0 left them.
        site.start()
        assert open_to_others(site.data) == []


def test_a_folder_that_holds_other_things_too_is_left_as_it_is(tmp_path, usual_umask):
    (tmp_path / "server").mkdir()
    (tmp_path / "server" / "notes.txt").touch()
    with closing(Site(tmp_path)) as site:
        site.publish("1")
        assert open_to_others(site.data) == ["notes.txt", "server"]
        assert stat.S_IMODE(site.data.stat().st_mode) == 0o755


def test_health_fails_while_the_disk_is_full(small_disk):
    def health():
        reply = httpx.get(f"{site.client.url}/healthz", trust_env=False)
        return reply.status_code, reply.json()["disk"], reply.json().get("problem")

    with closing(Site(small_disk)) as site:
        assert health() == (200, True, None)
        with suppress(OSError):
            (small_disk / "ballast").write_bytes(bytes(17 * 2**20))
        assert health() == (503, False, "The disk is full: 0 MB is free.")
        assert httpx.get(f"{site.client.url}/livez", trust_env=False).is_success
        (small_disk / "ballast").unlink()
        assert health() == (200, True, None)


def test_no_sweep_takes_a_file_that_is_about_to_be_published(site, monkeypatch):
    fleet, listing = site.server.fleet, site.server.fleet.blobs.listing
    monkeypatch.setattr(site.server.housekeeping, "tidy", lambda: None)

    def abandon(version):
        """Its files are uploaded, and lie unpublished for two days."""
        folder = make_release(site.folder, version, ballast=1000, seed=int(version))
        files = {digest_of(it.read_bytes()): it for it in folder.rglob("*") if it.is_file()}
        for sha256, path in files.items():
            site.client._call("PUT", "files", sha256, content=path.read_bytes())
        pass_time(site, 2 * DAY)
        return folder, digest_of((folder / "cpu" / "manifest.json").read_bytes())

    # The sweep has listed the old files. The publisher is then told that it need not upload them.
    folder, _ = abandon("1")
    stale, call = listing(), site.client._call

    def sweep_before_publishing(method, *path, **options):
        if (method, *path) == ("POST", "releases"):
            file_cleanup.sweep_files(fleet)
        return call(method, *path, **options)

    with monkeypatch.context() as racing:
        racing.setattr(fleet.blobs, "listing", lambda: stale)
        racing.setattr(site.client, "_call", sweep_before_publishing)
        site.client.publish(folder)

    # A program publishes its old uploads without asking first, and the sweep comes in the middle.
    (_, manifest), publish = abandon("2"), releases.publish
    sweep = threading.Thread(target=file_cleanup.sweep_files, args=[fleet])

    def publish_under_a_sweep(*arguments):
        release = publish(*arguments)
        sweep.start()
        sweep.join(0.3)
        return release

    monkeypatch.setattr(releases, "publish", publish_under_a_sweep)
    site.client._call("POST", "releases", json={"manifests": [manifest]})
    sweep.join()

    _, abandoned = abandon("3")
    file_cleanup.sweep_files(fleet)
    assert abandoned not in listing()
    site.enrol("one")
    for version in "12":  # A bundle needs every file.
        assert site.client.export(f"{MODEL}:{version}", site.folder / "bundle")["devices"] == 1
