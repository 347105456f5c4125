"""Which settings are in force before the TPM has answered."""

from edgefleet_agent.decisions.settings_trial import Refused, SettingsState, public_parts
from edgefleet_agent.settings import Settings
from edgefleet_ota.settings.keys import by_part

OPEN = {"outputs.till.webhook": "http://till/open"}
SECRET = {"outputs.till.webhook": "http://user:hunter2@till/new"}


def test_only_a_part_that_has_a_password_waits():
    thresholds = {f"models.shelf.class_thresholds.c{it}": 0.5 for it in range(101)}
    parts, refused = by_part(thresholds | OPEN), {"outputs.till": Refused(SECRET, "No.")}
    state = SettingsState(parts=parts, on_trial=by_part(SECRET), refused=refused)
    assert public_parts(state) == SettingsState(parts=parts)


def test_the_local_file_stands_in_only_for_a_part_that_it_holds():
    state = public_parts(SettingsState(parts=by_part(SECRET)))
    assert not Settings(given=OPEN).under_record(state).outputs
    assert Settings(given=OPEN, hold=("outputs",)).under_record(state).outputs
