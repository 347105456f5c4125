"""Answers samples with a framework: `python -m exporters.predict KIND REQUEST`.

Writes answers.npz: `output0` or `found0` and so on for each sample, and for pictures `levels`.
"""

import json
import sys
from importlib import import_module

import numpy as np

from . import PredictRequest, stay_offline

if __name__ == "__main__":
    stay_offline()
    exporter = import_module(f".from_{sys.argv[1]}", __package__)
    arrays = exporter.predict(PredictRequest(**json.loads(sys.argv[2])))
    np.savez("answers.npz", allow_pickle=False, **arrays)
