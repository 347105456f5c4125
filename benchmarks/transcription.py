"""`python -m benchmarks.transcription`: whisper-tiny on spoken digits, in float and as it is built.

The build sees two of the six speakers. The figures are for the other four, who chose nothing.
"""

import tempfile
from pathlib import Path

import edgefleet
from edgefleet_builder.progress import Progress
from edgefleet_builder.transcription.clips import Clip, Clips
from edgefleet_builder.transcription.comparing import model_of
from edgefleet_builder.transcription.scoring import Errors, texts_of
from edgefleet_ota.release import read_release
from tests.support.speech import digits, whisper_project

TARGETS = "cpu", "x86-cpu"  # The first is the source in float.


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        report = edgefleet.build(
            whisper_project(folder, digits("01")[::2]), TARGETS, folder / "release"
        )
        for it in report.artifacts[1].trials:
            print(f"{it.recipe}: {it.problem or f'{it.drop:+.1f} points'}", flush=True)
        unseen = Clips([Clip(it, it.parent.name) for it in digits("2345")])
        heard = []
        for built in report.artifacts:
            artifact = read_release(folder / "release")[built.target]
            heard.append(texts_of(model_of(artifact).transcribe(unseen, Progress(), "")))
            source, errors = (Errors.of(unseen.texts, it) for it in (heard[0], heard[-1]))
            size, timed = sum(it.size for it in artifact.manifest.files), built.performance
            print(
                f"{built.recipe}: {size / 1e6:.1f} MB, {size / report.reference.bytes:.1%} of the "
                f"source. Word error rate {100 - built.score:.1f}% in the build, "
                f"{errors.rate:.1f}% on {errors.total_words} unseen clips "
                f"({errors.rate - source.rate:+.1f}, within "
                f"{errors.margin(source):.1f}). Other words than in float for "
                f"{sum(map(bool, Errors.of(heard[0], heard[-1]).errors))} clips. "
                f"{sum(not it for it in errors.errors)} right, {heard[-1].count('')} empty. "
                f"{timed.p50_ms:.0f} ms and {timed.memory_bytes / 1e6:.0f} MB for a sentence.",
                flush=True,
            )


if __name__ == "__main__":
    main()
