"""Answers samples with a framework: `python -m exporters.predict KIND REQUEST`.

Writes answers.npz: `output0` or `found0` and so on for each sample, and for pictures `levels`.
"""

import json
import sys
from importlib import import_module

import numpy as np

from . import PredictRequest, explain, stay_offline

if __name__ == "__main__":
    stay_offline()
    exporter = import_module(f".from_{sys.argv[1]}", __package__)
    try:
        arrays = exporter.predict(PredictRequest(**json.loads(sys.argv[2])))
    except Exception as error:  # noqa: BLE001 - Each framework has its own.
        sys.exit(explain(error))
    np.savez("answers.npz", allow_pickle=False, **arrays)
