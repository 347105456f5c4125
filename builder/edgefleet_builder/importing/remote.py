"""Fetches a source from the Hugging Face hub, or from MLflow's registry."""

import glob
import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from edgefleet_builder.errors import one_line
from edgefleet_builder.importing.config import (
    CONFIG_FILES,
    check_checkpoint,
    is_whisper,
    read_config,
    writes_text,
)
from edgefleet_builder.importing.kinds import BY_NAME, FILES_OF, choose_file
from edgefleet_builder.mlflow import download_model
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_common.toml import suggestion

_HUB = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@([\w.%-]+))?(?:/(.*))?", re.IGNORECASE)
_CONFIG_PATTERNS = [f"*{it}" for it in CONFIG_FILES]


class Fetched(NamedTuple):
    root: Path
    path: Path  # The model's file, or a folder in which to look for it.
    revision: str


def is_remote(written: str) -> bool:
    return written.lower().startswith(("hf://", "models:/"))


def fetch(address: str) -> Fetched:
    if address.lower().startswith("hf://"):
        return _from_hub(address)
    folder, version = download_model(address)
    return Fetched(folder, folder, version)


def _from_hub(address: str) -> Fetched:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # They would draw over the build's.
    from huggingface_hub import model_info, snapshot_download
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    if not (parts := _HUB.fullmatch(address.rstrip("/"))):
        raise InputError(f"{address} should be like hf://OWNER/REPO or hf://OWNER/REPO@REV/FILE.")
    repository, revision, asked = parts.groups()
    try:
        info = model_info(repository, revision=revision and unquote(revision))
        names = [file.rfilename for file in info.siblings or ()]
        inside = [it for it in names if not asked or it.startswith(f"{asked}/")]
        if not inside and asked not in names:
            raise InputError(f"{repository} has no file {asked}. {suggestion(asked, names[:50])}")
        name = asked if asked in names else choose_file(inside, address)
        if BY_NAME.get(PurePosixPath(name).name) == "transformers":
            described = Path(
                snapshot_download(repository, revision=info.sha, allow_patterns=_CONFIG_PATTERNS)
            )
            read_config(described, folder := (described / name).parent)
            if not (writes_text(folder) or is_whisper(folder)):
                check_checkpoint(folder, address)
        root = snapshot_download(
            repository, revision=info.sha, allow_patterns=_download_patterns(name)
        )
    except EdgefleetError:
        raise
    except (RepositoryNotFoundError, RevisionNotFoundError) as error:
        advice = "Check its name. For a private one, run `hf auth login`."
        raise InputError(f"The hub has no {address}. {advice}") from error
    except Exception as error:  # The hub library's errors, and its HTTP library's.
        raise EdgefleetError(f"Cannot fetch {address}: {one_line(str(error))}") from error
    return Fetched(Path(root), Path(root, name), str(info.sha))


def _download_patterns(name: str) -> list[str]:
    """Returns patterns for the model's own files, and for those that describe it."""
    path = PurePosixPath(glob.escape(name))
    beside = FILES_OF.get(BY_NAME.get(path.name, ""), (f"{path.name}[._]data*",))
    return [str(path), *(str(path.parent / it) for it in beside), *_CONFIG_PATTERNS]
