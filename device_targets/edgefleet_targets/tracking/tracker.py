"""Gives boxes ids that last from frame to frame, in the manner of ByteTrack.

Sure boxes are matched first, and only they begin tracks. Unsure ones, as of someone half hidden,
keep a track going. Motion is a Kalman filter of constant velocity that steps by time, so a camera
may drop frames. Its noise scales with the box, and so one covariance serves all four coordinates.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

Box = tuple[float, float, float, float]  # x1, y1, x2, y2.

LOST_SECONDS = 1.5  # A track that is unseen for longer has ended,
LOST_FRAMES = 3  # if it has also missed this many frames.
# ByteTrack's constants, which are for one frame in thirty a second.
_FPS, _POSITION_NOISE, _SPEED_NOISE = 30, (1 / 20) ** 2, (1 / 160) ** 2
_SURE_OVERLAP, _UNSURE_OVERLAP = 0.2, 0.5
_SAME_THING = 0.7  # The overlap from which boxes of two labels, such as car and truck, are one.
_MOST_LEAD = 10  # Frames under another label, after which a track takes that at the latest.
_MOST_SLACK = 0.5  # Of a box's size, on each side, for frames that lie far apart.


class Found(NamedTuple):
    box: Box
    label: str
    score: float


Numbered = Sequence[tuple[int, Found]]
Alike = Callable[[str, str], bool]  # Whether one thing may go under both of two labels.


class Track:
    def __init__(self, found: Found, now: float, number: int = 0) -> None:
        self.id = number  # 0 until it has been seen twice running.
        self.label, self._lead = found.label, 1  # By how many frames it leads other labels.
        self.first_box = found.box
        self.start_at(found.box, now)

    @property
    def has_travelled(self) -> bool:
        """Whether its box is no longer much where it was first seen."""
        return not _pairs(
            [(0, Found(self.first_box, self.label, 1))], [(self, self.box)], _SAME_THING, 0, None
        )

    def start_at(self, box: Box, now: float, *, is_adrift: bool = False) -> None:
        """Forgets its motion. It `is_adrift` if it may have moved while nobody watched."""
        self.box, self.seen, self.missed, self.is_adrift = box, now, 0, is_adrift
        self._place, self._speed = _centred(box), [0.0] * 4
        self._covariance = 4 * _POSITION_NOISE, 0.0, 100 * _SPEED_NOISE

    def predict(self, seconds: float) -> Box:
        frames, (pp, ps, ss) = seconds * _FPS, self._covariance
        if self.missed:
            self._speed[2:] = 0, 0  # Or an unseen box would shrink to nothing.
        (x, y, width, height), (dx, dy, wider, taller) = self._place, self._speed
        x, y = x + dx * frames, y + dy * frames
        width, height = width + wider * frames, height + taller * frames
        self._place = [x, y, width, height]
        self._covariance = (
            pp + frames * (2 * ps + frames * ss + _POSITION_NOISE),
            ps + frames * ss,
            ss + frames * _SPEED_NOISE,
        )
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
        if found.label == self.label:
            self._lead += self._lead < _MOST_LEAD
        elif self._lead:
            self._lead -= 1
        else:
            self.label = found.label


class Tracker:
    def __init__(self, last_id: int = 0) -> None:
        self.tracks: list[Track] = []
        self.last_id, self._now = last_id, 0.0

    def hold(self, now: float) -> None:
        """Lets time pass in which nothing has moved."""
        for track in self.tracks:
            track.seen = track.seen if track.missed else now
        self._now = now

    def resume(self, now: float, scale: tuple[float, float]) -> None:
        """Goes on after a gap in the frames, which may have changed their size by `scale`."""
        self.tracks, self._now = [it for it in self.tracks if it.id], now
        for track in self.tracks:
            track.first_box = _scaled(track.first_box, *scale)
            track.start_at(_scaled(track.box, *scale), now, is_adrift=True)

    def update(
        self,
        found: Sequence[Found],
        now: float,
        sure: float,
        may_be_at: Callable[[Track, Box], bool] = lambda *_: False,
        are_alike: Alike = lambda *_: True,
    ) -> list[Track | None]:
        """The track of each box. One is `sure` from that score on.

        A track that overlaps no box takes the nearest one left that it `may_be_at`: anywhere if it
        is adrift, and otherwise within its own size.
        """
        seconds, self._now = max(0.0, now - self._now), now
        self.tracks = [it for it in self.tracks if not self._has_ended(it)]
        free = {it: it.predict(seconds) for it in self.tracks}
        owners: list[Track | None] = [None] * len(found)
        strong = [at for at, it in enumerate(found) if it.score >= sure]
        weak = [at for at, it in enumerate(found) if it.score < sure]
        slack = min(_MOST_SLACK, seconds)
        is_mixed = len({it.label for it in found}.union(it.label for it in free)) > 1
        for places, takes, least, margin, alike in (
            (strong, _has_id, _SURE_OVERLAP, 0.0, None),
            (weak, _is_followed, _UNSURE_OVERLAP, 0.0, None),
            (strong, bool, _SURE_OVERLAP, slack, None),
            (strong if is_mixed else (), bool, _SAME_THING, slack, are_alike),
            (weak if is_mixed else (), _is_followed, _SAME_THING, slack, are_alike),
        ):
            boxes = [(at, found[at]) for at in places if owners[at] is None] if free else None
            tracks = (it for it in free.items() if takes(it[0]))
            for at, track in _pairs(boxes, tracks, least, margin, alike) if boxes else ():
                owners[at] = track
                del free[track]
                track.correct(found[at], now)
                if not track.id:
                    track.id = self.last_id = self.last_id + 1
        if free and (boxes := [(at, found[at]) for at in strong if owners[at] is None]):
            for at, track in _nearest_pairs(boxes, list(filter(_has_id, free)), may_be_at):
                owners[at] = track
                del free[track]
                track.start_at(found[at].box, now)
        for track in free:
            track.missed += 1
        self.tracks = [it for it in self.tracks if it.id or not it.missed]
        for it in (found[at] for at in strong if owners[at] is None):
            if not (is_mixed and self._is_a_twin(it, are_alike)):
                self.tracks.append(Track(it, now))
        return owners

    def _has_ended(self, track: Track) -> bool:
        return track.missed >= LOST_FRAMES and self._now - track.seen > LOST_SECONDS

    def _is_a_twin(self, found: Found, are_alike: Alike) -> bool:
        """Whether it is a second box, under another label, of something that is tracked."""
        others = ((it, it.box) for it in self.tracks if not it.missed and it.label != found.label)
        return bool(_pairs([(0, found)], others, _SAME_THING, 0, are_alike))


def _has_id(track: Track) -> bool:
    return track.id > 0


def _is_followed(track: Track) -> bool:
    return track.id > 0 and not track.missed


def _pairs(
    boxes: Numbered,
    expected: Iterable[tuple[Track, Box]],
    least: float,
    margin: float,
    alike: Alike | None,
) -> Iterable[tuple[int, Track]]:
    """Pairs boxes and tracks of one label, or of `alike` ones, by intersection over union.

    Each box is first grown by `margin` of its size on every side.
    """
    grown = [(at, it.label, *(_grown(it.box, margin) if margin else it.box)) for at, it in boxes]
    costs = []
    for track, box in expected:
        left, top, right, bottom = _grown(box, margin) if margin else box
        for at, label, x1, y1, x2, y2 in grown:
            if (x1 < right and left < x2 and y1 < bottom and top < y2) and (
                label == track.label or (alike and alike(label, track.label))
            ):
                shared = (min(right, x2) - max(left, x1)) * (min(bottom, y2) - max(top, y1))
                union = (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared
                if shared > 0 and shared >= least * union > 0:
                    costs.append((-shared / union, at, track))
    return _cheapest_first(costs)


def _nearest_pairs(
    boxes: Numbered, tracks: Sequence[Track], may_be_at: Callable[[Track, Box], bool]
) -> Iterable[tuple[int, Track]]:
    costs = []
    for track in tracks:
        x, y, *sides = _centred(track.box)
        for at, it in boxes:
            distance = math.dist((x, y), _centred(it.box)[:2])
            is_in_reach = track.is_adrift or distance < max(sides)
            if is_in_reach and it.label == track.label and may_be_at(track, it.box):
                costs.append((distance, at, track))
    return _cheapest_first(costs)


def _cheapest_first(costs: Iterable[tuple[float, int, Track]]) -> Iterable[tuple[int, Track]]:
    taken: dict[int, Track] = {}
    used = set[Track]()
    for _, at, track in sorted(costs, key=itemgetter(0)):
        if at not in taken and track not in used:
            taken[at] = track
            used.add(track)
    return taken.items()


def _grown(box: Box, margin: float) -> Box:
    x1, y1, x2, y2 = box
    across, down = margin * (x2 - x1), margin * (y2 - y1)
    return x1 - across, y1 - down, x2 + across, y2 + down


def _scaled(box: Box, x: float, y: float) -> Box:
    return box[0] * x, box[1] * y, box[2] * x, box[3] * y


def _centred(box: Box) -> list[float]:
    x1, y1, x2, y2 = box
    return [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
