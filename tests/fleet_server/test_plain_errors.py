"""A refused request is told what is wrong in plain words, and an admin always remains."""

import pytest

from edgefleet.client import Client
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.formats import NAME_RULE

PASSWORD = "correct horse"
USER = {"name": "ops", "role": "admin", "password": PASSWORD}
ROLLOUT = {"model": "m", "version": "1"}
MISTAKES = [
    ("users", USER | {"name": "a b"}, "The name must be an email address, or one word of letters"),
    ("users", USER | {"password": "short"}, "The password must have at least 10 characters."),
    ("users", USER | {"role": "boss"}, "The role must be viewer, operator or admin."),
    ("users", {"name": "ops"}, "The role is missing."),
    ("users", USER | {"pasword": ""}, "This request takes no field named 'pasword'."),
    ("users", [], "The request must be a JSON object."),
    (
        "api-tokens",
        {"name": "a b", "role": "admin", "samples": True},
        f"The name must have {NAME_RULE}.",
    ),
    ("join-tokens", {"uses": 10**7}, "The number of devices must be at most 1,000,000."),
    ("join-tokens", {"uses": "1.5"}, "The number of devices must be a whole number."),
    ("join-tokens", {"expires_in_seconds": 0}, "The lifetime must be more than 0 seconds."),
    ("labels", {"devices": {"a b": {}}}, f"The name 'a b' must have {NAME_RULE}."),
    ("rollouts", ROLLOUT | {"limits": {"latency_ms": "x"}}, "The latency limit must be a number."),
    (
        "rollouts",
        ROLLOUT | {"gates": {"errors": -1}},
        "The threshold of the gate errors must be at",
    ),
]


def test_no_error_shows_a_pattern_or_a_fields_own_name(site):
    for path, body, said in MISTAKES:
        with pytest.raises(InputError) as raised:
            site.client._call("POST", path, json=body)
        assert str(raised.value).startswith(said)


def test_an_email_address_is_a_user_name_and_the_last_admin_stays(site):
    with pytest.raises(EdgefleetError, match="last admin"):
        site.client.revoke_api_token("admin")
    name = f"Night.Shift+{'x' * 60}@example.org"
    site.client.add_user(name, "admin", PASSWORD)
    site.client.create_api_token("expired", "admin", expires_in_seconds=1)
    site.skew = 2
    with Client.log_in(site.client.url, name, PASSWORD) as user:
        user.revoke_api_token("admin")
        for deed in (user.remove_user, lambda it: user.change_user(it, role="operator")):
            with pytest.raises(EdgefleetError, match="last admin"):
                deed(name)
        assert user.who_am_i() == {"name": name.lower(), "role": "admin", "samples": True}
