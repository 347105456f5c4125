"""How the commands come by a passphrase, and what they do without one."""

import os
import pty
import subprocess
import termios
from pathlib import Path

import pytest

from edgefleet.cli import server as commands
from edgefleet_common.key_wrapping import WrongPassphraseError
from edgefleet_common.passphrases import NoPassphraseError, is_locked
from edgefleet_server.settings import Settings
from tests.support.processes import OPERATOR, Daemon, call, call_json
from tests.support.releases import MODEL, make_release
from tests.support.valuables import PASSPHRASE
from tests.support.waiting import eventually

GIVEN = {"EDGEFLEET_PASSPHRASE": PASSPHRASE}
PORTS = ("--port", 0, "--enroll-port", 0, "--mqtt-port", 0)
# It faces a network as far as it knows, but listens on loopback and connects to nothing.
BEHIND_A_PROXY = ("--device-enrolment", "https://fleet.invalid:443")


def saved(path, text):
    path.write_bytes(f"\ufeff{text}\r\n".encode())
    return path


def at_a_terminal(folder, *arguments, typing):
    """Starts a command, and types a line at each of its prompts."""
    keyboard, terminal = pty.openpty()
    with (log := folder / "terminal").open("w") as out:
        command = [*OPERATOR, *map(str, arguments)]
        process = subprocess.Popen(
            command, stdin=terminal, stdout=out, stderr=out, start_new_session=True
        )
    try:
        for number, line in enumerate(typing, 1):
            eventually(lambda number=number: log.read_text().count(":") >= number, 60)
            eventually(lambda: not termios.tcgetattr(terminal)[3] & termios.ECHO)
            os.write(keyboard, f"{line}\n".encode())
        eventually(lambda: process.poll() is not None or "ready at" in log.read_text(), 60)
    finally:
        process.terminate()
        process.wait()
        os.close(keyboard)
        os.close(terminal)
    return log.read_text()


def test_which_servers_face_a_network():
    assert not Settings(address="localhost", broker="mqtts://[::1]:1").faces_network
    for settings in (
        Settings(bind="0.0.0.0"),
        Settings(address="fleet.invalid"),
        Settings(broker="mqtts://fleet.invalid:1"),
        Settings(device_brokers=("wss://fleet.invalid:1",)),
        Settings(device_enrolment="https://fleet.invalid:1"),
    ):
        assert settings.faces_network


def test_only_a_new_server_that_faces_a_network_needs_one(tmp_path):
    def passphrase(unencrypted=False, **changes):
        return commands._passphrase(tmp_path, None, unencrypted, changes)

    assert passphrase() is passphrase(unencrypted=True, address="fleet.invalid") is None
    with pytest.raises(NoPassphraseError):
        passphrase(address="fleet.invalid")
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/old.pem").touch()
    assert passphrase(address="fleet.invalid") is None


@pytest.mark.slow
def test_a_new_server_needs_one_and_shows_it_to_nobody(tmp_path, daemons):
    command = [*OPERATOR, "server", "--data", data := tmp_path / "data", *BEHIND_A_PROXY]
    assert "--unencrypted" in call(command, *PORTS, status=2, timeout=60).stderr
    assert not data.exists()
    server = daemons(Daemon(command, tmp_path / "log", GIVEN)).start(*PORTS)
    assert len(server.family()) > 1
    for process in server.family():
        for part in ("environ", "cmdline"):
            assert PASSPHRASE.encode() not in Path(f"/proc/{process.pid}/{part}").read_bytes()
    assert PASSPHRASE not in server.log
    assert all(map(is_locked, data.glob("keys/*.pem")))


@pytest.mark.slow
def test_the_life_of_a_passphrase(tmp_path, daemons):
    def run(*arguments, **options):
        done = call(OPERATOR, *arguments, "--data", data, timeout=120, **options)
        return done.stdout + done.stderr

    data, out = tmp_path / "data", tmp_path / "backup"
    server = daemons(Daemon([*OPERATOR, "server", "--data", data], tmp_path / "log"))
    server.start(*PORTS, *BEHIND_A_PROXY, "--unencrypted").stop()
    assert "Encrypted  No" in server.start().log
    assert "--unencrypted" in run("backup", "--out", out, status=2)
    assert "is empty" in run("backup", "--out", out, env={"EDGEFLEET_PASSPHRASE": ""}, status=2)
    assert not out.exists()
    server.stop()

    (credentials := tmp_path / "credentials").mkdir()
    saved(credentials / "edgefleet-passphrase", PASSPHRASE)
    server.env = {"CREDENTIALS_DIRECTORY": str(credentials)}
    assert "Encrypting" in server.start().log
    new = saved(tmp_path / "new", "another")
    run("passphrase", "--new-passphrase-file", new, env=GIVEN)
    run("backup", "--out", out, "--passphrase-file", "/dev/stdin", input="another\n")
    server.stop()
    assert "is encrypted" in run("server", status=2)
    assert "is encrypted" in run("server", "--unencrypted", status=2)
    assert "passphrase is wrong" in run("server", env=GIVEN, status=2)
    restoring = ["restore", out, "--data", tmp_path / "restored", "--passphrase-file", new]
    assert call_json(OPERATOR, *restoring)["encrypted"]


@pytest.mark.slow
def test_a_person_at_a_terminal_is_asked(tmp_path):
    data, out = ("--data", tmp_path / "data"), tmp_path / "backup"
    new = ["server", *data, *PORTS, *BEHIND_A_PROXY]
    assert "Encrypted  Keys" in at_a_terminal(tmp_path, *new, typing=["one", "one"])
    assert "Changed" in at_a_terminal(tmp_path, "passphrase", *data, typing=["one", "two", "two"])
    assert "Wrote" in at_a_terminal(tmp_path, "backup", *data, "--out", out, typing=["two"])
    restoring = ["restore", out, "--data", tmp_path / "restored"]
    assert "same passphrase" in at_a_terminal(tmp_path, *restoring, typing=["two"])


@pytest.mark.usefixtures("quick_passphrases")
def test_a_program_uses_a_locked_key(site, tmp_path, monkeypatch):
    site.client.rotate_key("release", out=(key := tmp_path / "key"), passphrase=PASSPHRASE)
    assert b"PRIVATE KEY" not in key.read_bytes()
    release = make_release(tmp_path, "1")
    for passphrase, error in ((None, NoPassphraseError), ("wrong", WrongPassphraseError)):
        with pytest.raises(error, match=str(key)):
            site.client.publish(release, keys=[key], passphrase=passphrase)
    monkeypatch.setenv("EDGEFLEET_PASSPHRASE", PASSPHRASE)
    assert site.client.publish(release, keys=[key])["version"] == "1"


@pytest.mark.slow
def test_every_command_takes_a_locked_key(site, tmp_path):
    def run(*arguments, **options):
        env = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}
        return call(OPERATOR, *arguments, env=env, **options)

    root, release = tmp_path / "root.pem", tmp_path / "release.pem"
    first, second = saved(tmp_path / "first", "one"), saved(tmp_path / "second", "two")
    assert "key lock" in run("key", "rotate", "root", "--out", root).stdout
    run("key", "lock", root, "--passphrase-file", first)
    run("key", "lock", root, "--passphrase-file", first, "--new-passphrase-file", second)
    assert "is locked" in run("key", "renew", "root", "--key", root, status=2).stderr
    given = ("--passphrase-file", second)
    run("key", "renew", "root", "--key", root, *given)
    run("key", "rotate", "release", "--key", root, "--out", release, *given)
    assert (is_locked(root), is_locked(release)) == (True, True)
    run("release", "publish", make_release(tmp_path, "1"), "--key", release, *given)
    run("release", "withdraw", f"{MODEL}:1", "--key", release, *given)
    run("backup", "--data", site.data, "--out", tmp_path / "backup", "--passphrase-file", first)
    restoring = ["restore", tmp_path / "backup", "--data", tmp_path / "restored", "--key", root]
    run(*restoring, "--passphrase-file", first, "--key-passphrase-file", second)
