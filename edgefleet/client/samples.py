"""Samples from the field, and their capture."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from edgefleet.client.http import PAGE_ITEMS, Api, Document, given, pairs

Label = Sequence[Mapping[str, Any]]
LABELS_AT_ONCE = 200


class Samples(Api):
    """All but `capture` and `stop_capture` need the permission for samples."""

    def start_capture(
        self, model: str, rules: Mapping[str, float | None] | None = None, **options: Any
    ) -> Document:
        """Start keeping inputs by rules such as `{"random": 0.01, "novel": None}`, or by all five.

        `options` are limit, disk, daily, windows, timezone, when_metered and dry_run, and a scope
        as for `set_settings`. Give each of the reply's `changes` to `wait_for_settings`.
        """
        body = given(rules=dict(rules or {}), **options)
        return dict(self._call("POST", "models", model, "capture", "start", json=body))

    def stop_capture(self, model: str, **scope: Any) -> Document:
        return dict(self._call("POST", "models", model, "capture", "stop", json=given(**scope)))

    def capture(
        self, model: str, *, select: Mapping[str, str] | None = None, **scope: Any
    ) -> list[Document]:
        """How capture fares on each device."""
        return self._list("models", model, "capture", **given(select=pairs(select), **scope))

    def samples(self, model: str, *, most: int | None = None, **wanted: Any) -> list[Document]:
        """List a model's samples, the last to arrive first. It takes what `each_sample` does."""
        return list(islice(self.each_sample(model, at_once=most or PAGE_ITEMS, **wanted), most))

    def each_sample(
        self,
        model: str,
        *,
        class_name: str | None = None,
        export: bool = False,
        at_once: int = PAGE_ITEMS,
        **wanted: Any,
    ) -> Iterator[Document]:
        """Yield each sample once, even while others arrive or are labelled.

        `wanted` takes ids, device, site, rule, version, state, split, min_score, max_score, since
        and until. With `export`, the audit log gets an entry that says how many, and which.
        """
        query = given(**wanted, **{"class": class_name}, limit=min(at_once, PAGE_ITEMS))
        page = self._call("GET", "models", model, "samples", params=query | {"export": export})
        yield from page
        while len(page) == query["limit"]:
            query["before"] = page[-1]["number"]
            yield from (page := self._call("GET", "models", model, "samples", params=query))

    def sample(self, model: str, sample_id: str) -> Document:
        return dict(self._call("GET", "models", model, "samples", sample_id))

    def sample_file(self, model: str, sample_id: str) -> bytes:
        """The input, as the device sent it."""
        with self._stream("GET", "models", model, "samples", sample_id, "file") as reply:
            return reply.read()

    def label_sample(
        self, model: str, sample_id: str, label: Label | None, *, tool: str = ""
    ) -> Document:
        """Set a label, as in `[{"label": "cat", "box": [x1, y1, x2, y2]}]`.

        An empty one says that nothing is there, and None takes back a label or a rejection.
        """
        return self.label_samples(model, {sample_id: label}, tool=tool)[0]

    def label_samples(
        self, model: str, labels: Mapping[str, Label | None], *, tool: str = ""
    ) -> list[Document]:
        """Set labels by id. With `tool`, they are recorded as an import from it."""
        return self._label(model, [{"id": it, "label": new} for it, new in labels.items()], tool)

    def reject_samples(self, model: str, ids: Sequence[str], *, tool: str = "") -> list[Document]:
        """Mark samples as of no use."""
        return self._label(model, [{"id": it, "rejected": True} for it in ids], tool)

    def delete_samples(
        self, model: str | None = None, ids: Sequence[str] | None = None, **wanted: Any
    ) -> Document:
        """Erase samples by id, by `device=` or `state=`, or with `everything=True` all of a model.

        With `dry_run=True` it only counts them.
        """
        body = given(model=model, ids=None if ids is None else list(ids), **wanted)
        first = last = self._call("POST", "sample-deletions", json=body)
        while last["left"] and not body.get("dry_run"):
            last = self._call("POST", "sample-deletions", json=body)
        return dict(first, left=last["left"])

    def _label(self, model: str, changes: list[Document], tool: str) -> list[Document]:
        done = []
        for at in range(0, len(changes), LABELS_AT_ONCE):
            body = {"labels": changes[at : at + LABELS_AT_ONCE], "tool": tool}
            done += self._call("POST", "models", model, "samples", "labels", json=body)
        return done
