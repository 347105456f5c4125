import pytest

from edgefleet_agent.decisions import settings_trial as trial
from edgefleet_agent.decisions.settings_trial import SettingsState
from edgefleet_agent.settings import Settings
from edgefleet_ota.settings.document import DeviceSettings

DOOR = {"cameras.door.source": "rtsp://a/1", "cameras.door.model": "people"}
MOVED = DOOR | {"cameras.door.source": "rtsp://b/1"}
TOP = {"models.people.top_k": 1}


def _after(state, values, **more):
    document = DeviceSettings(device="", serial=(0, state.serial[1] + 1), values=values, **more)
    return trial.received(state, document, {}, Settings().under, state.parts.__contains__)


@pytest.fixture
def back():
    """It has gone back from a camera's new address."""
    moved = _after(_after(SettingsState(), DOOR), MOVED)
    assert (moved.values, list(moved.on_trial)) == (MOVED, ["cameras.door"])
    return trial.went_back(moved, "cameras.door", "It is dark.")


def test_a_part_that_failed_holds_up_no_other_and_is_tried_again_only_when_asked(back):
    later = _after(back, MOVED | TOP)
    assert (later.values, later.on_trial) == (DOOR | TOP, {})
    assert trial.status_of(later).refused["cameras.door"].reason == "It is dark."
    assert _after(later, MOVED | TOP, attempt=1).values == MOVED | TOP
    assert _after(later, DOOR).refused == {}


def test_two_changes_in_one_trial_go_back_to_what_worked():
    state = _after(_after(SettingsState(), DOOR), MOVED)
    state = _after(state, DOOR | {"cameras.door.source": "rtsp://c/1"})
    assert trial.went_back(state, "cameras.door", "").values == DOOR


def test_an_older_document_changes_nothing(back):
    old = DeviceSettings(device="", serial=(0, 1), values=TOP)
    assert trial.received(back, old, {}, Settings().under, bool) == back


def test_the_device_itself_refuses_what_no_server_may_set():
    bad = {"cameras.door.source": "/etc/passwd", "cameras.door.model": "people", "port": 80}
    state = _after(SettingsState(), bad | TOP)
    assert (state.values, set(state.refused)) == (TOP, {"cameras.door", "port"})


def test_the_servers_source_gets_none_of_the_local_secrets_and_held_keys_stay():
    options = {"cameras.door.options.headers": "Key: 1", "cameras.door.options.framerate": 5}
    local = Settings(threads=2, given=DOOR | options | {"threads": 2}, hold=("threads",))
    assert local.under({}).cameras["door"].options == {"headers": "Key: 1", "framerate": 5}
    assert "Key: 1" not in str(local.described())
    now = local.under(MOVED | {"threads": 4})
    assert (now.threads, now.cameras["door"].source) == (2, "rtsp://b/1")
    assert set(now.cameras["door"].options) == {
        "framerate",
        "protocol_whitelist",
        "format_whitelist",
    }


def test_threads_can_go_back_once_after_they_have_passed():
    state = _after(_after(SettingsState(), {"threads": 1}), {"threads": 2})
    back = trial.went_back(trial.threads_doubted(trial.passed(state, "threads")), "threads", "")
    assert (back.values, trial.threads_doubted(back).on_trial) == ({"threads": 1}, {})
