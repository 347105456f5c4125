"""Which sets of labelled samples may speak for a release."""

from types import SimpleNamespace

import pytest

from edgefleet.samples.sites import _scores
from edgefleet_targets.tasks import TASKS, OutputSpec, Prediction


@pytest.mark.parametrize(("old_right", "vouches"), [(0, False), (20, True)])
def test_corrections_alone_do_not_vouch_as_swapped_classes_would_fit_them(old_right, vouches):
    task = TASKS.find("classification")(OutputSpec(), ["good", "bad"])
    classes = (Prediction(0, "good", 1),), (Prediction(1, "bad", 1),)
    new = [classes[n % 2] for n in range(30)]
    old = [classes[(n + (n >= old_right)) % 2] for n in range(30)]
    entries = [
        SimpleNamespace(id=f"{n:016x}", site="north", label=it, limits=())
        for n, it in enumerate(new)
    ]
    assert _scores(entries, (task, old), (task, new), "", may_vouch=True).vouches is vouches
