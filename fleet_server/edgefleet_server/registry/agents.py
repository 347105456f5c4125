"""Where a release of the agent differs from a model's, on the server."""

from edgefleet_ota.agent_release import AgentManifest
from edgefleet_ota.manifest import Scores
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.registry import Artifact
from edgefleet_targets.profiles import Target


def artifact_row(sha256: str, manifest: AgentManifest) -> Artifact:
    """Makes the row for a release of the agent, which has no precision and no score."""
    python, _, architecture = manifest.platform.partition("-")
    profile = Target(
        name=manifest.platform,
        description=f"The agent, for Python 3.{python[3:]} on {architecture}",
        rank=0,
        runtime="python",
        processor="cpu",
        precisions=("",),
    )
    return Artifact(
        name=manifest.name,
        version=manifest.version,
        target=manifest.platform,
        manifest=sha256,
        profile=profile,
        requires=manifest.requires,
        precision="",
        scores=Scores(metric="", score=0, reference=0, samples=0, method=""),
        size=sum(file.size for file in manifest.wheels),
    )


def why_unfit(device: Device, artifact: Artifact) -> str | None:
    if (platform := device.hello.platform) is None:
        return "needs an agent that can update itself"
    return None if platform == artifact.target else f"is not its platform, {platform}"
