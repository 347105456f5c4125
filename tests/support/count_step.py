"""A plugin's step that holds state and streams."""

import os
import time
from pathlib import Path

import msgspec

from edgefleet_targets.programs import Step
from edgefleet_targets.tasks import Prediction


class Count(Step):
    """Numbers its session's inputs, and streams two words for each.

    A black picture is called red with a low score. It does to those what `on_black` says.
    """

    inputs = 0

    def run(self, item, stream):
        self.inputs += 1
        best, options = item.predictions[0], self.spec.options
        trouble = options.get("on_black", "") if best.score < 0.5 else ""
        said = [msgspec.structs.replace(best, extra={"input": self.inputs})]
        if trouble == "fail at once":
            raise ValueError("It failed.")
        for word in range(10**9 if trouble == "go on" else 2):
            stream.emit([Prediction(word, "word", 1.0)])
            time.sleep(0.01 * bool(trouble))
        while trouble == "fall silent":
            stream.check()
            time.sleep(0.01)
        if trouble == "crash later":
            os.abort()
        if trouble == "fail later":
            raise ValueError("It failed.")
        return said

    def close(self):
        with Path(self.spec.options["log"]).open("a") as log:
            print(self.inputs, file=log)
