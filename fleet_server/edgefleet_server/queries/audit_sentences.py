"""Puts an audit entry into a sentence, with a link to each thing that it names. No I/O.

A subject is the words of a request's path, and then perhaps its body as JSON, which may be cut
short. An entry that cannot be read that way is shown as it was stored.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel
from rich.filesize import decimal

from edgefleet_common.wording import name_some
from edgefleet_server.governance.audit import SERVER

MAX_NAMES = 5
# A number stands for that word of the subject, and a name for the method of `_Entry`.
_SENTENCES = {
    "log_in": "logged in{how}",
    "failed_login": "failed to log in{how}",
    "create_login_link": "made a link that logs in",
    "add_user": "added the user {0} as {2}{permission}",
    "change_user": "gave the user {0} {access}",
    "remove_user": "removed the user {0}",
    "create_api_token": "made the API token {token}",
    "revoke_api_token": "revoked the API token {0}",
    "add_webhook": "added the webhook {all}",
    "change_webhook": "changed the webhook {rest}",
    "test_webhook": "tested the webhook {rest}",
    "remove_webhook": "removed the webhook {rest}",
    "create_join_token": "made join token {0}{token_options}",
    "revoke_join_token": "revoked join token {0}",
    "add_wheel": "gave the installer the wheel {0}",
    "remove_wheel": "took the wheel {0} from the installer",
    "enrol": "enrolled with join token {4}",
    "leave": "left the fleet, as its simulation ended",
    "import_report": "imported a report from {device}",
    "change_device": "changed {device}: {changes}",
    "label_devices": "imported labels for {imported}",
    "expect_devices": "imported labels for {names}, not yet enrolled",
    "approve_device": "approved {device}",
    "revoke_device": "revoked {device}",
    "retire_device": "retired {device}",
    "wipe": "wiped itself, and was revoked",
    "command_logs": "asked {device} for its log",
    "command_diagnose": "asked {device} for a diagnosis",
    "command_snapshot": "asked {device} for a picture from its camera {1}",
    "command_restart": "asked {device} to restart its agent",
    "remove_model": "removed {all}",
    "start_capture": "started the capture of {all}",
    "stop_capture": "stopped the capture of {all}",
    "import_samples": "imported samples from {device}",
    "delete_samples": "erased {all}",
    "expire_samples": "erased samples that were past their retention",
    "view_samples": "looked at samples of {0}",
    "download_samples": "downloaded samples of {0}",
    "export_samples": "exported {samples}{filters}",
    "label_samples": "labelled samples of {0}{tool}",
    "change_settings": "changed {rest}, in {change}",
    "roll_back_settings": "rolled back {change} of the settings",
    "retry_settings": "sent {device} its settings again",
    "ask_for_benchmark": "asked {device} for a benchmark",
    "pin_device": "pinned {device} to {pin}{accepting}",
    "unpin_device": "lifted the pin of {device} on {1}",
    "save_group": "saved the group {group}, for {devices}",
    "delete_group": "deleted the group {0}",
    "publish_release": "published {release}",
    "keep_comparison": "stored how {release} compares with {2}",
    "keep_site_scores": "stored how {release} compares with {2} at each site",
    "restrict_release": "allowed {release} on {allowed}",
    "restrict_model": "allowed every version of {0} on {allowed}",
    "withdraw_release": "withdrew {release}",
    "export_release": "exported a bundle of {release}, for {devices}{accepting}",
    "collect_releases": "deleted the files of releases that are no longer used",
    "start_rollout": "started {rollout}, for {devices}{accepting}",
    "steer_rollout": "{verb} {rollout}",
    "halt_rollout": "halted {halted}",
    "acknowledge_alert": "acknowledged {alert}",
    "acknowledge_alerts": "acknowledged {alerts}",
    "make_key": "made a new {0} key",
    "update_trust": "stored the next signed {all}",
    "restore": "was restored from a backup",
    "clock": "noted: {all}",
}
_ACCESS = {
    "password": "a new password",
    "samples": "the permission for samples",
    "no-samples": "no permission for samples",
}
_VERBS = {"pause": "paused", "resume": "resumed", "promote": "promoted", "abort": "aborted"}
_VERBS |= {"retry": "retried", "rollback": "rolled back"}


class Part(BaseModel):
    text: str
    link: str | None = None


Phrase = list[Part | str]


@dataclass(frozen=True)
class Known:
    """What the database adds to an entry. Devices are present names by id."""

    devices: Mapping[str, str]
    release_of: Callable[[int], tuple[str, str] | None]  # A rollout's.
    alert_of: Callable[[int], tuple[str, Mapping[str, str]] | None]  # Its message and device.


def describe(who: str, action: str, subject: str, known: Known) -> list[Part]:
    entry = _Entry(subject, known)
    phrase: Phrase = [f"did “{action.replace('_', ' ')}”", f": {subject}" * bool(subject)]
    with suppress(LookupError, ValueError, TypeError, AttributeError):
        pieces = enumerate(re.split(r"\{(\w+)\}", _SENTENCES[action]))
        phrase = [it for at, piece in pieces for it in (entry.fill(piece) if at % 2 else [piece])]
    kind, _, name = who.rpartition(":")
    actors = {"token": f"The token {name}", "": "The server" if who == SERVER else who}
    actor = entry.named(name) if kind == "device" else [actors.get(kind, who)]
    said = [Part(text=it) if isinstance(it, str) else it for it in (*actor, " ", *phrase) if it]
    return said if said[-1].text.endswith(".") else [*said, Part(text=".")]


class _Entry:
    def __init__(self, subject: str, known: Known) -> None:
        self.subject, self.known = subject, known
        words, brace, body = subject.partition("{")
        self.words, self._json = words.split(), brace + body

    @property
    def body(self) -> dict[str, Any]:
        return dict(json.loads(self._json or "{}"))

    def fill(self, name: str) -> Phrase:
        said = self.words[int(name)] if name.isdigit() else getattr(self, name)()
        return said if isinstance(said, list) else [said]

    def all(self) -> str:
        return self.subject

    def rest(self) -> str:
        """Returns what follows the first word, which is a number."""
        return self.subject.split(" ", 1)[-1]

    def change(self) -> Part:
        number = int(self.words[0])
        return Part(text=f"change {number}", link="/device-settings")

    def how(self) -> str:
        by = self.subject.startswith("by ")
        return self.subject and f" {'' if by else 'from '}{self.subject}"

    def access(self) -> str:
        given = [_ACCESS.get(it, f"the role {it}") for it in self.words[1:]]
        return " and ".join(given) or "nothing new"

    def permission(self) -> str:
        has_it = self.words[3:] or self.body.get("samples")
        return f", with {_ACCESS['samples']}" if has_it else ""

    def samples(self) -> str:
        count = int(self.words[1])
        return f"{count:,} sample{'s' * (count != 1)} of {self.words[0]}"

    def filters(self) -> str:
        chosen = "".join(self.subject.split(" ", 2)[2:])
        return chosen and f", with {chosen}"

    def tool(self) -> str:
        tool = self.subject.partition(" ")[2]
        return tool and f", by an import from {tool}"

    def token(self) -> str:
        return f"{self.body['name']}, as {self.body['role']}{self.permission()}"

    def token_options(self) -> str:
        uses, labels = self.body.get("uses", 1), _pairs(self.body.get("labels", {}))
        approval = ", each to be approved" * self.body.get("needs_approval", False)
        return f", for {uses:,} device{'s' * (uses != 1)}{labels and f' with {labels}'}{approval}"

    def device(self) -> Phrase:
        return self.named(self.words[0])

    def named(self, then: str) -> Phrase:
        for device, now in self.known.devices.items():
            link = Part(text=now if then == device else then, link=f"/devices/{device}")
            return [link, f" (now {now})" * (link.text != now)]
        return [then]

    def changes(self) -> str:
        if not self._json.startswith('{"'):  # Labels as they were typed, or no change.
            typed = self.subject.partition(" ")[2].removeprefix("{}")
            return f"labelled it {typed}" if typed else "nothing"
        labels, cap = self.body.get("labels", {}), self.body.get("bytes_per_second")
        given = _pairs({key: it for key, it in labels.items() if it})
        gone = ", ".join(key for key, it in labels.items() if not it)
        said = [
            self.body.get("name", self.words[0]) != self.words[0]
            and f"named it {self.body['name']}",
            given and f"labelled it {given}",
            gone and f"removed the label {gone}",
            cap and f"capped its downloads at {decimal(cap)} a second",
            cap == 0 and "lifted its bandwidth cap",
        ]
        return "; ".join(it for it in said if it) or "nothing"

    def imported(self) -> str:
        names = re.findall(r'"([^"]+)":\{', self.subject.removeprefix('{"devices":'))
        return name_some(names, MAX_NAMES) + ("" if self.subject.endswith("}}") else ", at least")

    def names(self) -> str:
        return name_some(self.words, MAX_NAMES)

    def pin(self) -> Part | str:
        version = "".join(self.words[2:3]) or self.body.get("version")
        return _release(self.words[1], version) if version else f"its release of {self.words[1]}"

    def accepting(self) -> str:
        if self.body.get("accept_changes"):
            return ", accepting its changes"
        return ", accepting another input size" if self.body.get("accept_size") else ""

    def group(self) -> Part:
        return Part(text=self.words[0], link=f"/devices?group={quote(self.words[0])}")

    def devices(self) -> str:
        group, labels = self.body.get("group"), _pairs(self.body.get("select", {}))
        among = f"the group {group}" if group else "devices" if labels else "all devices"
        return f"{among} with {labels}" if labels else among

    def release(self) -> Part:
        return _release(*" ".join(self.words).replace(":", " ").split()[:2])

    def allowed(self) -> str:
        choices = {key: " or ".join(it) for key, it in self.body.get("restriction", {}).items()}
        return f"devices with {_pairs(choices)} only" if choices else "any device"

    def verb(self) -> str:
        return _VERBS[self.words[1]]

    def rollout(self, word: int = 0) -> Phrase:
        number = int(self.words[word])
        link = Part(text=f"rollout {number}", link=f"/rollouts/{number}")
        release = self.known.release_of(number)
        return [link, " of ", _release(*release)] if release else [link]

    def halted(self) -> Phrase:
        return [*self.rollout(1), ". ", self.subject.split(": ", 1)[1]]

    def alerts(self) -> Part:
        kind = self.body.get("code", "").replace("_", " ")
        return Part(text=f"all open {kind and f'“{kind}” '}alerts", link="/alerts?show=all")

    def alert(self) -> Phrase:
        said: Phrase = [Part(text=f"alert {self.words[0]}", link="/alerts?show=all")]
        if found := self.known.alert_of(int(self.words[0])):
            for device, name in found[1].items():
                said += [" on ", Part(text=name, link=f"/devices/{device}")]
            said.append(f": {found[0]}")
        return said


def _release(name: str, version: str) -> Part:
    return Part(text=f"{name}:{version}", link=f"/releases/{quote(name)}/{quote(version)}")


def _pairs(pairs: Mapping[str, str]) -> str:
    return ", ".join(map("=".join, pairs.items()))
