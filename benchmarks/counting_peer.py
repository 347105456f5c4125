"""Counts the visitors with PyAV, OpenCV, float ONNX Runtime, supervision and trackers."""

import json
import sys
from collections import Counter

import av
import cv2
import numpy as np
import onnxruntime
import supervision as sv
import trackers

SIDE, DWELL_SECONDS = 416, 5
CELLS = np.array(
    [(x, y, stride) for stride in (8, 16, 32) for y, x in np.ndindex(*[SIDE // stride] * 2)], "f4"
)


def people(session, picture):
    scale = SIDE / max(picture.shape[:2])
    small, boxed = (
        cv2.resize(picture, None, fx=scale, fy=scale),
        np.full((SIDE, SIDE, 3), 114, "u1"),
    )
    boxed[: small.shape[0], : small.shape[1]] = small
    (name,) = (it.name for it in session.get_inputs())
    rows = session.run(None, {name: cv2.dnn.blobFromImage(boxed)})[0][0]
    likely = rows[:, 4] * rows[:, 5] > 0.25
    rows, cells = rows[likely], CELLS[likely]
    centres, sizes = (
        (rows[:, :2] + cells[:, :2]) * cells[:, 2:],
        np.exp(rows[:, 2:4]) * cells[:, 2:],
    )
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]) / scale
    found = sv.Detections(
        boxes, confidence=rows[:, 4] * rows[:, 5], class_id=np.zeros(len(rows), int)
    )
    return found.with_nms(0.45)


def main(model, video, fps):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    cv2.setNumThreads(1)
    session, fps = onnxruntime.InferenceSession(model, options), int(fps)
    tracker, stays, inferred = trackers.ByteTrackTracker(frame_rate=fps), Counter(), 0
    with av.open(video) as file:
        stream, centre = file.streams.video[0], [sv.Position.CENTER]
        width, height = stream.width, stream.height
        ends = (sv.Point(0.72 * width, y) for y in (0, height))
        line = sv.LineZone(*ends, triggering_anchors=centre)
        corners = np.array([[0.4, 0.1], [0.7, 0.1], [0.7, 1], [0.4, 1]]) * (width, height)
        zone = sv.PolygonZone(corners.astype(int), triggering_anchors=centre)
        for number, frame in enumerate(file.decode(stream)):
            if number % round(stream.average_rate / fps) == 0:
                found = tracker.update(people(session, frame.to_ndarray(format="bgr24")))
                found, inferred = found[found.tracker_id >= 0], inferred + 1
                line.trigger(found)
                stays.update(found.tracker_id[zone.trigger(found)].tolist())
    kinds = ["crossed"] * (line.in_count + line.out_count)
    kinds += ["dwelt" for frames in stays.values() if frames >= DWELL_SECONDS * fps]
    print(json.dumps({"inferred": inferred, "events": [{"type": it} for it in kinds]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
