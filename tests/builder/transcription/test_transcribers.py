"""Builds of a made-up Whisper: its data, its budget, its known answers and its comparison."""

import json

import msgspec
import pytest

import edgefleet
from edgefleet.fleet_targets import choose_targets, describe_spec
from edgefleet_builder.report.performance import measure
from edgefleet_builder.spec import read_spec
from edgefleet_builder.spec.draft import write_draft
from edgefleet_builder.transcription import known
from edgefleet_builder.transcription.clips import read_clips
from edgefleet_builder.transcription.scoring import Errors
from edgefleet_common.errors import InputError
from edgefleet_ota.errors import WrongAnswersError
from edgefleet_ota.release import read_release
from edgefleet_targets.probe import probe
from tests.builder.environments import new_cache
from tests.support import speech
from tests.support.speech import hearing_weights, tone_project, write_whisper


@pytest.fixture
def build(tmp_path, monkeypatch):
    speech.without_frameworks(monkeypatch, tmp_path)
    tone_project(tmp_path)

    def build(version="1", targets=("x86-cpu",), **changes):
        return edgefleet.build(
            tone_project(tmp_path, version, **changes), targets, tmp_path / version
        )

    return build


@pytest.mark.slow
def test_it_is_timed_also_in_a_folder_that_is_named_from_here(tmp_path, build, monkeypatch):
    monkeypatch.setattr("edgefleet_builder.transcription.building.measure", measure)
    monkeypatch.chdir(tmp_path)
    (built,) = edgefleet.build("1.toml", ["x86-cpu"], "out").artifacts
    assert built.performance.p50_ms > 0


def test_init_writes_a_spec_that_builds_for_cpus(tmp_path, build):
    write_draft(tmp_path / "whisper", spec := tmp_path / "model.toml", data=tmp_path / "clips")
    assert read_spec(spec).task == "transcription"
    report = edgefleet.build(spec, ["cpu", "arm-cpu", "jetson"], tmp_path / "out")
    plain, small, refused = report.artifacts
    assert (report.reference.metric, plain.score, small.score) == ("word accuracy", 100, 100)
    assert (plain.precision, small.recipe) == ("fp32", "INT8 weights, and it computes in float")
    assert small.bytes < 0.7 * plain.bytes
    assert "Build for arm-cpu" in refused.reason
    assert "middle/0.5.wav" in (tmp_path / "out/report.html").read_text()
    manifest = read_release(tmp_path / "out")["arm-cpu"].manifest
    assert (manifest.recorded_answers, manifest.known_answers.synthetic) == (None, True)
    found = msgspec.to_builtins(probe())
    assert choose_targets([{"capabilities": found}], describe_spec(spec)[2]) in (
        ["x86-cpu"],
        ["arm-cpu"],
    )


def test_without_transcripts_it_is_held_to_the_sources_words(tmp_path, build, monkeypatch):
    monkeypatch.setattr(known, "FOLDER", tmp_path)  # In real speech it hears only near ties.
    for word, name in zip(speech.PITCHES, known.SAID, strict=True):
        (tmp_path / name).write_bytes(speech.wav(speech.tone(word)))
    for word, speaker in zip(speech.PITCHES, "abc", strict=True):
        (tmp_path / "clips" / word).rename(tmp_path / "clips" / speaker)
    report = build(budget={"min_agreement": 0.4}, checks={"accept": ["low-score"]})
    assert (report.reference.metric, report.reference.budget) == ("same words", 60)
    assert (len(report.artifacts[0].trials), report.artifacts[0].score) == (1, 100)


def test_a_recipe_that_loses_words_gives_way(tmp_path, build):
    weights = hearing_weights()
    weights["decoder.layers.0.encoder_attn.v_proj.weight"][:3, 20:22] = 900  # Their inputs are 0.
    weights["encoder.layer_norm.weight"][20:22] = weights["encoder.layer_norm.bias"][20:22] = 0
    write_whisper(tmp_path / "whisper", weights)
    (artifact,) = build().artifacts
    assert (artifact.recipe, artifact.drop) == ("FP16 layers and an INT8 embedding", 0)
    assert artifact.trials[-2].drop > 30


def test_known_answers_catch_damaged_graphs(tmp_path, build):
    build()
    artifact = read_release(tmp_path / "1")["x86-cpu"]
    artifact.prove(program := artifact.open_program(on_cpu=True)[0])
    infer = program.main.runtime.infer
    program.main.runtime.infer = lambda given: {k: 0.7 * it for k, it in infer(given).items()}
    with pytest.raises(WrongAnswersError):
        artifact.prove(program)


@pytest.mark.slow
def test_a_release_is_compared_with_the_last(tmp_path, build):
    def objections(version, **changes):
        build(version, checks={"accept": ["low-score"]}, **changes)
        spec, earlier = tmp_path / f"{version}.toml", [tmp_path / "1"]
        return str(
            edgefleet.compare_releases(spec, tmp_path / version, earlier)[0].objections or ""
        )

    build()
    write_whisper(tmp_path / "tuned", hearing_weights(seed=1))
    assert objections("2", source="tuned") == ""
    assert 'language = "detected"' in objections("3", transcription={"language": "de"})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"data": None}, "needs speech"),
        ({"transcription": {"language": "xx"}}, "no language 'xx'. Give one of: de, en"),
        ({"data": {"evaluation": "wrong.csv"}}, "rate is 100% on your transcripts"),
        ({"data": {"evaluation": "quiet.wav"}}, "holds no words"),
        ({"data": {"evaluation": "bad.wav"}}, "bad.wav: This model takes sound"),
        ({"audio": {"sample_rate": 8000}}, "takes no audio"),
        ({"task": "classification"}, 'task = "transcription"'),
    ],
)
def test_a_bad_spec_is_refused(tmp_path, build, changes, words):
    (tmp_path / "wrong.csv").write_text("file,text\nclips/low/0.5.wav,high\n")
    (tmp_path / "quiet.wav").write_bytes(speech.wav(speech.silence(1)))
    (tmp_path / "bad.wav").write_bytes(b"RIFF")
    with pytest.raises(InputError, match=words):
        build(**changes)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", '\ufeffYes, "sir"'),
        ("1-2.trans.txt", 'a Yes, "sir"\r\n'),
        ("metadata.csv", '\ufefffile_name,Transcription\r\na.wav,"Yes, ""sir"""\r\n\r\n'),
        ("metadata.csv", 'path;text\nC:\\data\\a.wav;"Yes, ""sir"""\n'),
        ("list.tsv", 'id\tpath\tsentence\n7\ta.wav\tYes, "sir"\n'),
        ("list.jsonl", '{"audio_filepath": "/elsewhere/a.wav", "text": "Yes, \\"sir\\""}\n\n'),
    ],
)
def test_transcripts_are_read_as_tools_write_them(tmp_path, name, text):
    (tmp_path / "a.wav").touch()
    (tmp_path / name).write_bytes(text.encode())
    given = tmp_path / name if name.startswith("list") else tmp_path
    assert read_clips(given).texts == ['Yes, "sir"']


def test_a_missing_transcript_is_named(tmp_path):
    for name in ("a.wav", "a.txt", "b.wav"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"b\.wav has no transcript"):
        read_clips(tmp_path)


def test_word_errors_ignore_only_spelling():
    right = ["Seven dogs, isn't it?", "a b c d", "你好吗", ""]
    errors = Errors.of(right, ["7 dogs isn\u2019t it", "a x d e", "你们好吗", "thanks"])
    assert (errors.errors, errors.words) == ([0, 3, 1, 1], [4, 4, 3, 0])


@pytest.mark.slow
def test_the_graphs_answer_as_transformers_does_or_the_build_stops(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFLEET_CACHE", new_cache(tmp_path))
    spec = tone_project(tmp_path, data=None, checks={"accept": ["low-score"]})
    folder = write_whisper(tmp_path / "whisper", speech.random_weights(0.3))
    assert edgefleet.build(spec, ["cpu"], tmp_path / "out").artifacts[0].performance.p50_ms > 0
    config = json.loads((folder / "config.json").read_text()) | {"activation_function": "relu"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="from those in Transformers"):
        edgefleet.build(spec, ["cpu"], tmp_path / "out")
