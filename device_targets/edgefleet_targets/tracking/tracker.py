"""Gives boxes ids that last from frame to frame, in the manner of ByteTrack.

Sure boxes are matched first, and only they begin tracks. Unsure ones, as of someone half hidden,
keep a track going. Motion is a Kalman filter of constant velocity that steps by time, so a camera
may drop frames. Its noise scales with the box, and so one covariance serves all four coordinates.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

Box = tuple[float, float, float, float]  # x1, y1, x2, y2.

LOST_SECONDS = 1.5  # A track that is unseen for longer has ended,
LOST_FRAMES = 3  # if it has also missed this many frames.
# ByteTrack's constants, which are for one frame in thirty a second.
_FPS, _POSITION_NOISE, _SPEED_NOISE = 30, (1 / 20) ** 2, (1 / 160) ** 2
_SURE_OVERLAP, _UNSURE_OVERLAP = 0.2, 0.5
_MOST_SLACK = 0.5  # Of a box's size, on each side, for frames that lie far apart.


class Found(NamedTuple):
    box: Box
    label: str
    score: float


class Track:
    def __init__(self, found: Found, now: float, number: int = 0) -> None:
        self.id = number  # 0 until it has been seen twice running.
        self.label = found.label
        self.start_at(found.box, now)

    def start_at(self, box: Box, now: float, *, is_adrift: bool = False) -> None:
        """Forgets its motion. It `is_adrift` if it may have moved while nobody watched."""
        self.box, self.seen, self.missed, self.is_adrift = box, now, 0, is_adrift
        self._place, self._speed = _centred(box), [0.0] * 4
        self._covariance = 4 * _POSITION_NOISE, 0.0, 100 * _SPEED_NOISE

    def predict(self, seconds: float) -> Box:
        frames, (pp, ps, ss) = seconds * _FPS, self._covariance
        if self.missed:
            self._speed[2:] = 0, 0  # Or an unseen box would shrink to nothing.
        self._place = [p + s * frames for p, s in zip(self._place, self._speed, strict=True)]
        self._covariance = (
            pp + frames * (2 * ps + frames * ss + _POSITION_NOISE),
            ps + frames * ss,
            ss + frames * _SPEED_NOISE,
        )
        x, y, width, height = self._place
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2

    def correct(self, found: Found, now: float) -> None:
        pp, ps, ss = self._covariance
        to_place, to_speed = pp / (pp + _POSITION_NOISE), ps / (pp + _POSITION_NOISE)
        for axis, measured in enumerate(_centred(found.box)):
            error = measured - self._place[axis]
            self._place[axis] += to_place * error
            self._speed[axis] += to_speed * error
        self._covariance = pp - to_place * pp, ps - to_place * ps, ss - to_speed * ps
        self.box, self.seen, self.missed, self.is_adrift = found.box, now, 0, False


class Tracker:
    def __init__(self, last_id: int = 0) -> None:
        self.tracks: list[Track] = []
        self.last_id, self._now = last_id, 0.0

    def hold(self, now: float) -> None:
        """Lets time pass in which nothing has moved."""
        for track in self.tracks:
            track.seen += now - self._now
        self._now = now

    def resume(self, now: float, scale: tuple[float, float]) -> None:
        """Goes on after a gap in the frames, which may have changed their size by `scale`."""
        self.tracks, self._now = [it for it in self.tracks if it.id], now
        for track in self.tracks:
            (x1, y1, x2, y2), (x, y) = track.box, scale
            track.start_at((x1 * x, y1 * y, x2 * x, y2 * y), now, is_adrift=True)

    def update(
        self,
        found: Sequence[Found],
        now: float,
        sure: float,
        may_be_at: Callable[[Track, Box], bool] = lambda *_: False,
    ) -> list[Track | None]:
        """The track of each box. One is `sure` from that score on.

        A track that is adrift and overlaps no box takes the nearest that it `may_be_at`.
        """
        seconds, self._now = max(0.0, now - self._now), now
        self.tracks = [it for it in self.tracks if not self._has_ended(it, seconds)]
        free = {it: it.predict(seconds) for it in self.tracks}
        owners: list[Track | None] = [None] * len(found)
        strong = [at for at, it in enumerate(found) if it.score >= sure]
        weak = [at for at, it in enumerate(found) if it.score < sure]
        slack = min(_MOST_SLACK, seconds)
        for places, tracks, least, margin in (
            (strong, [it for it in free if it.id], _SURE_OVERLAP, 0.0),
            (weak, [it for it in free if it.id and not it.missed], _UNSURE_OVERLAP, 0.0),
            (strong, list(free), _SURE_OVERLAP, slack),
        ):
            boxes = {at: found[at] for at in places if owners[at] is None}
            for at, track in _pairs(
                boxes, ((it, free[it]) for it in tracks if it in free), least, margin
            ):
                owners[at] = track
                del free[track]
                track.correct(found[at], now)
                if not track.id:
                    track.id = self.last_id = self.last_id + 1
        strays = [
            (math.dist(track.box, found[at].box), at, track)
            for track in free
            if track.is_adrift
            for at in strong
            if owners[at] is None and found[at].label == track.label
            if may_be_at(track, found[at].box)
        ]
        for _, at, track in sorted(strays, key=lambda it: it[0]):
            if owners[at] is None and track in free:
                owners[at] = track
                del free[track]
                track.start_at(found[at].box, now)
        for track in free:
            track.missed += 1
        born = (Track(found[at], now) for at in strong if owners[at] is None)
        self.tracks = [*(it for it in self.tracks if it.id or not it.missed), *born]
        return owners

    def _has_ended(self, track: Track, gap: float) -> bool:
        """After a long break, nobody can tell who is who."""
        is_lost = track.missed >= LOST_FRAMES and self._now - track.seen > LOST_SECONDS
        return is_lost or gap > 10 * LOST_SECONDS


def _pairs(
    boxes: dict[int, Found], expected: Iterable[tuple[Track, Box]], least: float, margin: float
) -> Iterable[tuple[int, Track]]:
    """Pairs boxes and tracks of one label, those that overlap most first."""
    candidates = [
        (shared, at, track)
        for track, box in expected
        for at, it in boxes.items()
        if it.label == track.label and (shared := _overlap(box, it.box, margin)) >= least
    ]
    taken: dict[int, Track] = {}
    used = set[Track]()
    for _, at, track in sorted(candidates, key=lambda it: -it[0]):
        if at not in taken and track not in used:
            taken[at] = track
            used.add(track)
    return taken.items()


def _overlap(a: Box, b: Box, margin: float) -> float:
    """Intersection over union, with each box grown by `margin` of its size on every side."""
    aw, ah, bw, bh = a[2] - a[0], a[3] - a[1], b[2] - b[0], b[3] - b[1]
    width = min(a[2] + margin * aw, b[2] + margin * bw) - max(
        a[0] - margin * aw, b[0] - margin * bw
    )
    if width <= 0:
        return 0.0
    height = min(a[3] + margin * ah, b[3] + margin * bh) - max(
        a[1] - margin * ah, b[1] - margin * bh
    )
    if height <= 0:
        return 0.0
    return width * height / ((aw * ah + bw * bh) * (1 + 2 * margin) ** 2 - width * height)


def _centred(box: Box) -> list[float]:
    x1, y1, x2, y2 = box
    return [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
