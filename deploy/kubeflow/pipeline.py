"""The builder as a Kubeflow Pipelines component, in a pipeline that shows its use.

python pipeline.py REGISTRY/edgefleet-builder:0.2.0     # writes component.yaml and pipeline.yaml

It needs Kubeflow Pipelines 2.3 or later. Before that, only root could write a step's artifacts.
"""

import sys
from typing import Any

from kfp import compiler, dsl


def builder_component(image: str) -> Any:
    @dsl.container_component
    def edgefleet_build(  # The SDK would take a return type for an output.
        project: dsl.Input[dsl.Dataset], targets: str, release: dsl.Output[dsl.Model]
    ):
        """Builds `project`, a folder with model.toml and its files. `targets` has commas between.

        The step fails if a target is refused, so no later step publishes a part of a release.
        """
        arguments = [f"{project.path}/model.toml", "--target", targets, "--out", release.path]
        return dsl.ContainerSpec(image=image, command=["edgefleet", "build"], args=arguments)

    return edgefleet_build


def main(image: str) -> None:
    build = builder_component(image)

    @dsl.pipeline(name="edgefleet-release")
    def pipeline(project_uri: str, targets: str = "arm-cpu,jetson") -> dsl.Model:
        project = dsl.importer(artifact_uri=project_uri, artifact_class=dsl.Dataset)
        step = build(project=project.output, targets=targets)
        return step.set_cpu_request("2").set_memory_request("4G").outputs["release"]

    compiler.Compiler().compile(build, "component.yaml")
    compiler.Compiler().compile(pipeline, "pipeline.yaml")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python pipeline.py BUILDER_IMAGE")
    main(sys.argv[1])
