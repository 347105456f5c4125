"""The agent's handle on a camera's process."""

import select
import time
import weakref
from collections.abc import Callable, Sequence

from edgefleet_agent.serving import children, wire
from edgefleet_agent.serving.wire import (
    Captured,
    Listening,
    NextFrame,
    OpenCamera,
    Picture,
    Refusal,
)
from edgefleet_agent.shortage import is_shortage
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.settings.values import Camera
from edgefleet_targets.sound.spec import AudioSpec
from edgefleet_targets.tracking.scene import Overlay
from edgefleet_targets.tracking.tracker import Box

SILENCE_SECONDS = 30  # A camera that sends nothing for this long is opened again.


class CameraError(EdgefleetError):
    code = "camera_lost"


class DecoderError(CameraError):
    """Its process has died or hangs. A board's decoder can do that."""


def opening(
    camera: Camera, decoders: tuple[str, ...] = (), audio: AudioSpec | None = None
) -> OpenCamera:
    """`audio` is that of its model, if that is known."""
    options = {key: str(value) for key, value in camera.options.items()}
    if camera.listens:
        listening = Listening.of(audio, camera.max_fps) if audio else Listening()
        return OpenCamera(camera.source, options, listening=listening)
    return OpenCamera(camera.source, options, decoders if camera.hardware_decoder else ())


class Reader:
    def __init__(self, camera: OpenCamera, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called while it waits, and raises to call that off."""
        self._check, self._lent = check, weakref.WeakSet[object]()
        self._gathering = max(it.length, it.step) / it.rate if (it := camera.listening) else 0
        self._link, theirs = wire.pair()
        with theirs:
            self.process = children.spawn("edgefleet_agent.cameras.reader_main", theirs)
            self._link.settimeout(SILENCE_SECONDS)
            wire.send(self._link, camera)

    def next_frame(
        self, period: float = 0, tracked: Sequence[Box] | None = None, *, fine: bool = False
    ) -> tuple[Captured, memoryview]:
        """The newest frame, whose bytes stay as they are while anybody holds them."""
        message, data = self._ask(
            NextFrame(period, tracked, may_overwrite=not self._lent, fine=fine)
        )
        assert isinstance(message, Captured)
        self._lent = weakref.WeakSet([data.obj] if message.has_moved and message.size else [])
        return message, data

    def picture(self, overlay: Overlay) -> bytes:
        """The last frame as a JPEG."""
        return bytes(self._ask(Picture(overlay))[1])

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        self._link.close()

    def _ask(self, question: NextFrame | Picture) -> tuple[wire.Message, memoryview]:
        deadline = time.monotonic() + SILENCE_SECONDS + self._gathering
        try:
            wire.send(self._link, question)
            while not select.select([self._link], [], [], 0.5)[0]:
                self._check()
                if time.monotonic() > deadline:
                    raise DecoderError(f"It sent nothing for {SILENCE_SECONDS} s.")
            message, data = wire.receive(self._link)
        except (OSError, EOFError) as error:
            if is_shortage(error):
                raise CameraError("The device is short of memory or open files.") from error
            raise DecoderError("Its decoder crashed.") from error
        if isinstance(message, Refusal):
            raise CameraError(message.message)
        return message, data
