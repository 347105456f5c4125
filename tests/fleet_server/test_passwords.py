import hashlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from argon2 import PasswordHasher

from edgefleet.client import Client
from edgefleet_common.errors import EdgefleetError
from edgefleet_server.governance import access, passwords

PASSWORD = "a password for tests"
# From the database in tests/compatibility/samples/0.1.0.tar.xz.
STORED_BY_0_1_0 = (
    "scrypt$32768$8$3$79621da4723ecaa9892a398f25ecf85b$"
    "99279be526d09de3bffd72203da6bcd994861610758077535f51ff43843103ad"
    "6a20c29ddbce551965dc2d25b91b272b22e59023491c960e9945f7e942bae283"
)


def test_an_old_hash_logs_in_and_is_replaced_once(site):
    def stored():
        with site.server.fleet.read() as work:
            return access.find_user(work, "ops").password

    with site.server.fleet.write() as work:
        access.add_user(work, "ops", "operator", STORED_BY_0_1_0)
    with pytest.raises(EdgefleetError, match="is wrong"):
        Client.log_in(site.client.url, "ops", PASSWORD.upper())
    assert stored() == STORED_BY_0_1_0
    first = Client.log_in(site.client.url, "ops", PASSWORD)
    assert (renewed := stored()).startswith("$argon2id$")
    second = Client.log_in(site.client.url, "ops", PASSWORD)
    assert stored() == renewed
    assert (
        first.who_am_i()
        == second.who_am_i()
        == {"name": "ops", "role": "operator", "samples": False}
    )


@pytest.mark.slow
def test_every_failure_does_the_same_work(monkeypatch):
    users, done = [None, STORED_BY_0_1_0, passwords.hash_password(PASSWORD)], []

    def spy(owner, name, describe):
        real = getattr(owner, name)

        def call(*arguments, **options):
            done.append(describe(options))
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, call)

    spy(hashlib, "scrypt", lambda it: f"scrypt {it['n']} {it['r']} {it['p']}")
    spy(PasswordHasher, "hash", lambda _: "argon2")
    spy(PasswordHasher, "verify", lambda _: "argon2")
    for stored in users:
        done.clear()
        assert not passwords.matches("a wrong password", stored)
        assert sorted(done) == ["argon2", "scrypt 32768 8 3"]


def test_only_a_few_passwords_are_hashed_at_once(monkeypatch):
    hashing, crowds = set(), []

    def slow_hash(*_, **__):
        hashing.add(threading.get_ident())
        time.sleep(0.05)
        crowds.append(len(hashing))
        hashing.remove(threading.get_ident())
        return b"a hash"

    monkeypatch.setattr(hashlib, "scrypt", slow_hash)
    monkeypatch.setattr(PasswordHasher, "hash", slow_hash)
    with ThreadPoolExecutor(12) as pool:
        logins = [pool.submit(passwords.matches, PASSWORD, None) for _ in range(6)]
        changes = [pool.submit(passwords.hash_password, PASSWORD) for _ in range(6)]
    assert [it.result() for it in logins + changes] == [False] * 6 + [b"a hash"] * 6
    assert max(crowds) == passwords.AT_ONCE
