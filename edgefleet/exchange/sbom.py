"""Writes a release's bill of materials in CycloneDX 1.6. One release always gives the same bill."""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from edgefleet_common.durable import AnyPath
from edgefleet_ota.formats import digest_of_file
from edgefleet_ota.manifest import Manifest, Part
from edgefleet_ota.release import read_release, verify_file

Component = dict[str, Any]


def release_sbom(release: AnyPath) -> dict[str, Any]:
    """Lists each artifact with its files, source model, data, tools and required runtime."""
    folder = Path(release)
    manifests = [artifact.manifest for artifact in read_release(folder).values()]
    for manifest in manifests:
        for file in manifest.files:
            verify_file(folder, file)
    digests = {it.target.name: digest_of_file(folder / it.path) for it in manifests}
    artifacts = [_artifact(it, digests[it.target.name]) for it in manifests]
    needs = {it.target.name: [*_origins(it), *_runtimes(it)] for it in manifests}
    name, version = manifests[0].name, manifests[0].version
    tools = {tool for manifest in manifests for tool in _tools(manifest).items()}
    shared = {part["bom-ref"]: part for parts in needs.values() for part in parts}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_OID, "".join(digests.values())).urn,
        "version": 1,
        "metadata": {
            "component": _component("machine-learning-model", "release", name, version=version),
            "tools": {"components": [_tool(*tool) for tool in sorted(tools)]},
        },
        "components": [*artifacts, *shared.values()],
        "dependencies": [
            {"ref": "release", "dependsOn": [it["bom-ref"] for it in artifacts]},
            *(
                {"ref": f"artifact:{target}", "dependsOn": [it["bom-ref"] for it in parts]}
                for target, parts in needs.items()
            ),
        ],
    }


def _artifact(manifest: Manifest, digest: str) -> Component:
    target, scores = manifest.target.name, manifest.scores
    metrics = [
        {"type": scores.metric, "value": str(value), "slice": which}
        for which, value in (("artifact", scores.score), ("source model", scores.reference))
    ]
    return _component(
        "machine-learning-model",
        f"artifact:{target}",
        f"{manifest.name}/{target}",
        version=manifest.version,
        hashes=_hashes(digest),  # Of its manifest, which holds those of its files.
        modelCard={
            "modelParameters": {
                "task": manifest.pipeline.task,
                "datasets": [{"ref": it["bom-ref"]} for it in _data(manifest)],
            },
            "quantitativeAnalysis": {"performanceMetrics": metrics},
        },
        properties=_properties(target=target, precision=manifest.precision, scored=scores.method),
        components=[
            _component("file", f"file:{target}:{it.path}", it.path, hashes=_hashes(it.sha256))
            for it in manifest.files
        ],
    )


def _origins(manifest: Manifest) -> list[Component]:
    """The source and the data of each model. Two models may share them."""
    found = (it for part in manifest.all_parts.values() for it in (_source(part), *_data(part)))
    return list({it["bom-ref"]: it for it in found}.values())


def _source(manifest: Part) -> Component:
    origin = manifest.origin
    digest = origin.sha256 if origin else manifest.source_sha256
    name = origin.location if origin else "source model"
    source = _component("machine-learning-model", f"source:{digest}", name, hashes=_hashes(digest))
    if origin:
        source["properties"] = _properties(kind=origin.kind, built_from=manifest.source_sha256)
        source |= {"version": origin.revision} if origin.revision else {}
    return source


def _data(manifest: Part) -> Iterator[Component]:
    for role, used in manifest.data.items():
        yield _component(
            "data",
            f"{role}:{used.sha256}",
            f"{role} data",
            hashes=_hashes(used.sha256),
            data=[{"type": "dataset", "name": role}],
            properties=_properties(samples=used.samples),
        )


def _runtimes(manifest: Manifest) -> Iterator[Component]:
    """Lists the libraries that the device must have.

    A release names its runtime but does not contain it, so the version is the device's own.
    """
    name, oldest = manifest.target.runtime, manifest.target.needs.runtime_version
    needed = _properties(oldest_version=oldest) if oldest else []
    yield _component("library", f"runtime:{name}:{oldest or 'any'}", name, properties=needed)
    if second := manifest.target.stand_in_runtime:
        yield _component("library", f"runtime:{second}:any", second)
    if manifest.tokenizer:
        yield _component("library", "runtime:tokenizers", "tokenizers")


def _tools(manifest: Manifest) -> dict[str, str]:
    origins = filter(None, (it.origin for it in manifest.all_parts.values()))
    return manifest.tools | {tool: it for origin in origins for tool, it in origin.exporter.items()}


def _tool(name: str, version: str) -> Component:
    purl = f"pkg:pypi/{quote(name.lower().replace('_', '-'))}@{quote(version)}"
    return _component("application", f"tool:{name}:{version}", name, version=version, purl=purl)


def _component(kind: str, reference: str, name: str, **more: object) -> Component:
    return {"type": kind, "bom-ref": reference, "name": name, **more}


def _hashes(sha256: str) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": sha256}]


def _properties(**values: object) -> list[dict[str, str]]:
    return [{"name": f"edgefleet:{key}", "value": str(value)} for key, value in values.items()]
