"""Every MQTT topic, and the broker rules that confine a device to its own.

All messages go at QoS 0, without retention or sessions. Each is safe to repeat, and its sender
repeats it until it is answered, so the broker holds nothing that matters.
"""

import re
from enum import Enum

PREFIX = "edgefleet/v1"
SERVER_ID = "server"  # The name in the server's own client certificate.
DEVICE_ID_PATTERN = r"[0-9a-f]{16}"
MAX_PACKET_BYTES = 64 * 1024  # The lowest limit among the large hosted brokers.
MAX_PAYLOAD_BYTES = MAX_PACKET_BYTES - 1024


class Channel(Enum):
    STATUS = "up/status"
    GOODBYE = "up/goodbye"
    TELEMETRY = "up/telemetry"
    FETCH = "up/fetch"
    UPLOAD = "up/file"
    SAMPLE = "up/sample"
    DESIRED = "down/desired"
    RECEIPT = "down/receipt"
    CHUNK = "down/chunk"
    STORED = "down/stored"
    SAMPLE_STORED = "down/sample"


_CHANNELS = {channel.value: channel for channel in Channel}
_TOPIC = re.compile(rf"{PREFIX}/({DEVICE_ID_PATTERN})/({'|'.join(_CHANNELS)})")


def topic(device: str, channel: Channel) -> str:
    return f"{PREFIX}/{device}/{channel.value}"


def parse_topic(text: str) -> tuple[str, Channel] | None:
    """A topic's device and channel. None for a topic that this version does not know."""
    match = _TOPIC.fullmatch(text)
    return (match[1], _CHANNELS[match[2]]) if match else None


def device_in(text: str) -> str:
    """The device of any topic that the broker's rules let through, known or not."""
    return text.removeprefix(f"{PREFIX}/").partition("/")[0]


def uplink(device: str = "+") -> str:
    """The filter for what a device may publish."""
    return f"{PREFIX}/{device}/up/#"


def downlink(device: str = "+") -> str:
    """The filter for what a device may receive."""
    return f"{PREFIX}/{device}/down/#"
