"""Runs an exporter: `python -m exporters KIND REQUEST`.

On a failure, the last line that it prints is shown to the user.
"""

import json
import os
import sys
from importlib import import_module
from importlib.metadata import version

import numpy as np
import onnx

from . import MODEL, ExportRequest, explain, stay_offline


def main(kind: str, request: ExportRequest) -> None:
    stay_offline()
    exporter = import_module(f".from_{kind}", __package__)
    if not request.allow_pickle:
        sys.addaudithook(_refuse_pickled_code)
    for number, (inputs, outputs) in enumerate(exporter.export(request)):
        arrays = {f"input{i}": np.asarray(it) for i, it in enumerate(inputs)}
        arrays |= {f"output{i}": np.asarray(it) for i, it in enumerate(outputs)}
        np.savez(MODEL.with_name(f"probe{number}.npz"), allow_pickle=False, **arrays)
    _remove_local_details()
    MODEL.with_name("tools.json").write_text(json.dumps({it: version(it) for it in exporter.TOOLS}))


def _refuse_pickled_code(event: str, arguments: tuple[object, ...]) -> None:
    """Ends the process when a pickle loads code.

    Raising is not enough, because some loaders catch an error and try another way.
    """
    if event == "pickle.find_class":
        name = ".".join(map(str, arguments))
        _fail(f"it holds pickled code ({name}). If you trust it, add --allow-pickle.")


def _remove_local_details() -> None:
    """Removes the source paths that exporters note for each node. They would go to every device."""
    model = onnx.load(MODEL, load_external_data=False)
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    # Ultralytics notes the time, which would make each export differ, and where its data lay.
    for entry in [it for it in model.metadata_props if it.key in ("date", "description")]:
        model.metadata_props.remove(entry)
    MODEL.write_bytes(model.SerializeToString())


def _fail(message: str) -> None:
    sys.stderr.flush()
    print("\n" + " ".join(message.split()), flush=True)
    os._exit(1)  # Frameworks print more as they close.


if __name__ == "__main__":
    try:
        main(sys.argv[1], ExportRequest(**json.loads(sys.argv[2])))
    except Exception as error:  # noqa: BLE001 - Each framework has its own.
        _fail(explain(error))
