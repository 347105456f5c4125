"""Builds of language models, with the real llama.cpp and Transformers."""

import io
import json
from pathlib import Path
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers

import edgefleet
from edgefleet.fleet_targets import choose_targets
from edgefleet_builder.generation import prompts, scoring, search
from edgefleet_builder.generation.quantising import Option
from edgefleet_builder.generation.scoring import SCORED, Score, margin_of
from edgefleet_builder.generation.search import types_within
from edgefleet_builder.generation.texts import deal, read_data, read_texts
from edgefleet_builder.progress import Progress
from edgefleet_builder.spec import Data
from edgefleet_builder.spec.draft import write_draft
from edgefleet_common.errors import InputError
from edgefleet_ota.delta.make import ModelFile, make_delta
from edgefleet_ota.errors import WrongAnswersError
from edgefleet_ota.manifest import TensorMap
from edgefleet_ota.release import read_release
from edgefleet_targets.capabilities import Capabilities, Hardware
from edgefleet_targets.runtimes import RuntimeInfo
from tests.builder.environments import framework, run
from tests.support import language
from tests.support.language import ANSWER, END, chat_spec, write_checkpoint, write_gguf
from tests.support.marks import slow


def _delta_bytes(new, old):
    def model(release):
        listed = (release / "x86-cpu/model.gguf.tensors.json").read_bytes()
        spans = msgspec.json.decode(listed, type=TensorMap).tensors
        return ModelFile(release / "x86-cpu/model.gguf", spans)

    make_delta(model(new), old and model(old), out := io.BytesIO())
    return out.tell()


@pytest.mark.slow
def test_init_and_build_keep_the_budget_and_ship_none_of_the_text(tmp_path):
    source, secret = write_checkpoint(tmp_path / "model"), "valve leaks motor hums"
    (tmp_path / "text.txt").write_text(language.text(1))
    write_draft(source, spec := tmp_path / "model.toml", data=tmp_path / "text.txt")
    (tmp_path / "asked.csv").write_text("Question;Answer\nHow is it?;runs smoothly\nAnd?;no\n")
    spec.write_text(spec.read_text().replace("\n# evaluation", '\nevaluation = "asked.csv" #'))
    report = edgefleet.build(spec, ["x86-cpu", "jetson", "intel-npu"], out := tmp_path / "out")
    built, jetson, npu = report.artifacts
    assert (built.score >= 95, built.bytes < 0.5 * report.reference.bytes) == (True, True)
    assert (built.measures[0].score, built.language.kl_divergence > 0) == (50, True)
    assert (jetson.bytes, npu.status, "NPU" in npu.reason) == (built.bytes, "refused", True)
    assert "How is it?" in (out / "report.html").read_text()
    shipped = b"".join(it.read_bytes() for it in out.glob("*/**/*.*"))
    assert secret in language.text(1)
    assert not [it for it in (secret, "How is it", str(tmp_path)) if it.encode() in shipped]
    assert edgefleet.Pipeline.open(out).chat("Report").text == ANSWER


@pytest.mark.slow
def test_a_fine_tune_and_a_new_template_travel_as_deltas(tmp_path):
    write_checkpoint(tmp_path / "model")
    write_checkpoint(tmp_path / "tuned", tuned=0.01)
    (tmp_path / "spaced.jinja").write_text(f" {language.TEMPLATE}")
    first, second, third = (tmp_path / f"r{it}" for it in "123")
    edgefleet.build(chat_spec(tmp_path, "1", "model"), ["x86-cpu"], first)
    report = edgefleet.build(chat_spec(tmp_path, "2", "tuned"), ["x86-cpu"], second, previous=first)
    assert "as in the previous release" in report.artifacts[0].recipe
    assert _delta_bytes(second, first) < 0.15 * _delta_bytes(second, None)
    spec = chat_spec(tmp_path, "3", "tuned", generation={"template": "spaced.jinja"})
    edgefleet.build(spec, ["x86-cpu"], third, previous=second)
    old, new = (read_release(it)["x86-cpu"].manifest for it in (second, third))
    assert old.files == new.files
    (found,) = edgefleet.compare_releases(spec, third, [second])
    assert (found.objections, found.samples) == ([], len(prompts.known_chats()))
    assert "another template" in " ".join(it.sentence for it in found.checks)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"answer": "Every pump runs runs runs runs"}, "repeats itself"),
        slow({"answer": END}, "stops on only 0"),
        ({"template": language.TEMPLATE.replace("done", "eot_id")}, "no token of this model"),
    ],
)
def test_a_model_that_cannot_chat_is_refused(tmp_path, fault, words):
    write_gguf(tmp_path / "model.gguf", answer=fault.get("answer", ANSWER + END))
    (tmp_path / "template.jinja").write_text(fault.get("template", language.TEMPLATE))
    with pytest.raises(InputError, match=words):
        edgefleet.build(chat_spec(tmp_path), ["cpu"], tmp_path / "out")


@pytest.mark.slow
def test_another_tokenizer_is_refused_and_a_missing_stop_token_is_added(tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    language.tokenizer([prompts.plain_text()]).save(str(folder / "tokenizer.json"))
    with pytest.raises(InputError, match="Is the tokenizer its own"):
        edgefleet.build(spec := chat_spec(tmp_path, source="model"), ["cpu"], tmp_path / "out")
    write_checkpoint(folder)
    for name, change in (
        ("config", {"eos_token_id": 0}),
        ("tokenizer_config", {"eos_token": language.START}),
    ):
        (file := folder / f"{name}.json").write_text(
            json.dumps(json.loads(file.read_text()) | change)
        )
    assert "lacks the stop token" in edgefleet.build(spec, ["cpu"], tmp_path / "out").warnings[0]
    text, usage = edgefleet.Pipeline.open(tmp_path / "out").chat(
        {"messages": [{"role": "user", "content": "a"}], "temperature": 0}
    )
    assert (text, usage.ending) == (ANSWER, "finished")


@pytest.mark.slow
def test_known_answers_and_comparing_see_other_weights_and_a_smaller_context(tmp_path):
    write_gguf(tmp_path / "model.gguf")
    write_gguf(other := tmp_path / "other.gguf", answer=f"Valves leak badly;{END}")
    edgefleet.build(chat_spec(tmp_path), ["cpu"], first := tmp_path / "r1")
    spec = chat_spec(tmp_path, "2", generation={"context": 256})
    edgefleet.build(spec, ["cpu"], tmp_path / "r2")
    (found,) = edgefleet.compare_releases(spec, tmp_path / "r2", [first])
    assert found.objections == ["Its context is 256 tokens, and was 512."]
    other.replace(first / "cpu/model.gguf")
    artifact = read_release(first)["cpu"]
    with pytest.raises(WrongAnswersError):
        artifact.prove(artifact.open_program(on_cpu=True)[0])


def _pieces():
    """A tokenizer as SentencePiece's are saved: with a mark for spaces, and bytes for the rest."""
    made = Tokenizer(models.BPE(byte_fallback=True))
    made.normalizer, made.decoder = normalizers.Replace(" ", "\u2581"), decoders.ByteFallback()
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=[*language.MARKERS, *(f"<0x{it:02X}>" for it in range(256))],
        max_token_length=4,
        show_progress=False,
    )
    made.train_from_iterator(prompts.plain_text().split("\n"), trainer)
    made.post_processor = processors.TemplateProcessing(
        f"{language.START} $A", special_tokens=[(language.START, 0)]
    )
    saved = json.loads(made.to_str())
    del saved["added_tokens"][len(language.MARKERS) :]
    return json.dumps(saved)


@pytest.mark.heavy
def test_each_family_converts_to_what_transformers_computes(tmp_path):
    """Their weights are random, so they can neither read nor stop."""
    run(framework("pytorch"), "-I", Path(__file__).with_name("make_families.py"), tmp_path)
    roles = (write_checkpoint(tmp_path / "own") / "tokenizer_config.json").read_text()
    for folder in sorted(it.parent for it in tmp_path.glob("*/generation_config.json")):
        has_pieces = folder.name.startswith(("gemma", "mistral"))
        (folder / "tokenizer.json").write_text(
            _pieces() if has_pieces else language.tokenizer().to_str()
        )
        (folder / "tokenizer_config.json").write_text(roles)
        checks = {"accept": ["tokenizer", "endless", "repetition"]}
        spec = chat_spec(tmp_path, source=folder.name, checks=checks)
        target = "x86-cpu" if folder.name == "gemma2" else "cpu"  # One with tied weights.
        report = edgefleet.build(spec, [target], tmp_path / "out")
        assert (report.passed, "otherwise than" in str(report.warnings)) == (True, False), folder
    config = json.loads((folder / "config.json").read_text()) | {"hidden_act": "relu"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="differ from Transformers'"):
        edgefleet.build(spec, ["cpu"], tmp_path / "out")


def test_bits_go_where_they_do_most_good():
    options = {
        "touchy": [Option("Q8_0", 80, 0), Option("Q5_0", 50, 30), Option("Q4_0", 40, 90)],
        "robust": [Option("Q8_0", 80, 0), Option("Q5_0", 50, 3), Option("Q4_0", 40, 9)],
    }
    assert [list(types_within(options, it).values()) for it in (1, 10, 40)] == [
        ["Q8_0", "Q8_0"],
        ["Q8_0", "Q4_0"],
        ["Q5_0", "Q4_0"],
    ]


@pytest.mark.parametrize("windows", [4, 40])
def test_the_margin_holds_although_passages_differ(windows):
    random = np.random.default_rng(0)
    drops = 100 * random.binomial(SCORED, random.beta(5, 95, (1000, windows))) / SCORED
    covered = [abs(it.mean() - 5) <= margin_of(it.tolist()) for it in drops]
    assert 0.93 < np.mean(covered) < 0.99


def test_a_model_that_only_just_keeps_the_budget_gets_more_bits(tmp_path, monkeypatch):
    """The scores are made up, with a wider margin than the search expects."""
    names, written = [f"t{it}" for it in range(20)], {}
    options = {it: [Option("Q8_0", 80, 0), Option("Q4_0", 40, 0.001)] for it in names}

    def write(types, path):
        written.update(types)
        path.touch()

    def score(_):
        drop = 1.4 * [*written.values()].count("Q4_0") ** 0.5
        return Score(100 - drop, 2, drop**2, 1, 1, 5080)

    quantiser = Mock(
        write=write, options=lambda _: options, rung=lambda _: dict.fromkeys(names, "Q8_0")
    )
    monkeypatch.setattr(search, "Scorer", lambda *_: Mock(score=score, windows=40))
    finder = search.Search(Mock(), quantiser, Mock(), 5, tmp_path, Progress())
    found = finder.run(tmp_path / "model.gguf", None, lambda _: None)
    first, *_ = (it for it in found.trials if "evaluation" in it.recipe)
    assert (first.drop <= 5, "On other text" in first.problem) == (True, True)
    assert 0 < found.score.drop <= 3


@pytest.mark.slow
def test_a_model_is_scored_as_it_writes_also_by_a_build_with_blas(tmp_path, monkeypatch):
    source, model = write_gguf(tmp_path / "model.gguf"), tmp_path / "small.gguf"
    scoring.run_program("llama-quantize", [source, model, "Q8_0"], tmp_path)
    scorer = scoring.Scorer(source, language.text(1), 4, tmp_path)
    found = scorer.score(model).perplexity
    monkeypatch.setattr(scorer, "_batch", 1)
    assert found == pytest.approx(scorer.score(model).perplexity, rel=2e-5)


def test_the_shares_of_a_text_have_no_line_in_common(tmp_path):
    (tmp_path / "a.txt").write_text("\ufeff" + language.text(1).replace("\n", "\r\n") * 2)
    chat = [
        {"role": "user", "content": language.text(1, 200)},
        {"role": "assistant", "content": "b"},
    ]
    (tmp_path / "b.jsonl").write_text(json.dumps({"messages": chat}))
    calibration, evaluation = read_texts(tmp_path / "a.txt"), read_texts(tmp_path / "b.jsonl")
    for shares in (deal(calibration, evaluation), deal(calibration, None)):
        texts = shares.study, shares.search, shares.evaluation
        a, b, c = ({line for line in it.split("\n") if len(line) > 60} for it in texts)
        assert (min(map(len, (a, b, c))) > 50, a & b, a & c, b & c) == (True, set(), set(), set())
    assert [it.answer for it in evaluation.questions] == ["b"]
    with pytest.raises(InputError, match="too short"):
        deal(evaluation, evaluation)


def test_questions_in_the_only_data_are_scored_and_kept_from_the_search(tmp_path):
    answers = language.text(1).split("\n")
    rows = "".join(f"Why {at}?,{it}\n" for at, it in enumerate(answers))
    (file := tmp_path / "a.csv").write_text(f"Question,Answer\n{rows}")
    data = read_data(Data(calibration="a.csv"), tmp_path)
    asked, shares = [it.answer for it in data["evaluation"].questions], deal(*data.values())
    assert (len(asked), answers.index(asked[-1]) > 800) == (67, True)
    assert not set(asked) & set(f"{shares.study}\n{shares.search}".split("\n"))
    assert len(shares.evaluation) > 20_000
    file.write_text("question,answer\nWhere?,Paris\nWhen?,Today\nWhy?,Well, it leaks\n")
    with pytest.raises(InputError, match="line 4, has extra cells"):
        read_texts(file)


def test_deploy_builds_for_the_processor_that_llama_cpp_can_use():
    def kind(architecture, processors, **more):
        runtimes = {"llama.cpp": RuntimeInfo("1", dict.fromkeys(processors, ("int8",)))}
        found = Capabilities(Hardware(architecture, cpu_features=("avx2",), **more), runtimes)
        return [{"capabilities": msgspec.to_builtins(found)}]

    jetson = {"accelerators": {"jetson": "Orin"}}
    assert choose_targets(kind("x86_64", ["cpu"]), "llama.cpp") == ["x86-cpu"]
    assert choose_targets(kind("aarch64", ["cpu"], **jetson), "llama.cpp") == ["arm-cpu"]
    assert choose_targets(kind("aarch64", ["cpu", "gpu"], **jetson), "llama.cpp") == ["jetson"]
