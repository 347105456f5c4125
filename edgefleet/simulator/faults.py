"""What can be made to go wrong with a release."""

import re
from dataclasses import dataclass

from edgefleet_common.errors import InputError

KINDS = ("slow", "errors", "collapse", "crash", "silence", "wrong-answers")


@dataclass(frozen=True)
class Fault:
    kind: str
    version: str
    target: str | None = None

    def strikes(self, version: str, target: str) -> bool:
        return self.version == version and self.target in (None, target)


def parse_fault(text: str) -> Fault:
    match = re.fullmatch(r"([^@]+)@([^/]+)(?:/(.+))?", text.strip())
    if match is None or match[1].lower() not in KINDS:
        raise InputError(
            f"{text!r} is not a fault. Write KIND@VERSION, with one of {', '.join(KINDS)}."
        )
    return Fault(match[1].lower(), match[2], match[3])
