"""Turns off the usage reports that vendors' libraries send by default."""

import os

SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "YOLO_OFFLINE": "true",
}


def silence_vendors() -> None:
    """Call before importing a vendor's library: some report as they are imported."""
    os.environ.update(SWITCHES)
