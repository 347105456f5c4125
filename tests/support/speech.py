"""A made-up Whisper, which hears one word in each of three pitches, and data for the real one."""

import json
import os
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from edgefleet_targets.sound.decoding import Sound, encode_wav
from tests.builder.models import write_spec

WHISPER = "hf://openai/whisper-tiny"
NAME, RATE, WIDTH = "ears", 16_000, 32
PITCHES = {"low": (410, 10), "middle": (1500, 36), "high": (4000, 62)}  # Hertz, and the mel band.
GERMAN = "tief", "mitte", "hoch"
WORDS = "?", *PITCHES, *GERMAN
SPECIAL = (
    *("endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startoflm"),
    *("startofprev", "nospeech", "notimestamps"),
)
IDS = {name: at for at, name in enumerate((*WORDS, *SPECIAL))}
FIRST_TIME = len(IDS)
# The channels. The first three are the pitches, and the last five say what the last token was.
QUIET, SETS_LANGUAGE, IS_GERMAN, START, TASK, BEGUN, WORD, ENDED = range(3, 11)


def tone(word, seconds=0.6):
    times = np.arange(round(seconds * RATE)) / RATE
    wave = np.sin(2 * np.pi * PITCHES[word][0] * times) * np.sin(np.pi * times / seconds)
    return (0.5 * wave).astype(np.float32)


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def wav(*parts):
    return encode_wav(Sound(np.concatenate(parts), RATE))


def random_weights(scale, seed=0):
    random, weights = np.random.default_rng(seed), {}

    def add(name, *shape, has_bias=True):
        weights[f"{name}.weight"] = random.normal(len(shape) == 1, scale, shape)
        weights.update({f"{name}.bias": random.normal(0, scale, shape[0])} if has_bias else {})

    add("encoder.conv1", WIDTH, 80, 3)
    add("encoder.conv2", WIDTH, WIDTH, 3)
    add("decoder.embed_tokens", FIRST_TIME + 1501, WIDTH, has_bias=False)
    for side, length, attentions in (
        ("encoder", 1500, ["self_attn"]),
        ("decoder", 448, ["self_attn", "encoder_attn"]),
    ):
        add(f"{side}.embed_positions", length, WIDTH, has_bias=False)
        add(f"{side}.layer_norm", WIDTH)
        add(f"{side}.layers.0.final_layer_norm", WIDTH)
        add(f"{side}.layers.0.fc1", 2 * WIDTH, WIDTH)
        add(f"{side}.layers.0.fc2", WIDTH, 2 * WIDTH)
        for name in (f"{side}.layers.0.{it}" for it in attentions):
            add(f"{name}_layer_norm", WIDTH)
            for kind in ("q", "k", "v", "out"):
                add(f"{name}.{kind}_proj", WIDTH, WIDTH, has_bias=kind != "k")
    return weights


def hearing_weights(words=tuple(PITCHES), seed=0):
    """It names a window's loudest pitch, in German after that language or a prompt in it."""
    weights = random_weights(1e-4, seed)
    for channel, (_, band) in enumerate(PITCHES.values()):
        weights["encoder.conv1.weight"][channel, band, 1] = 40
        weights["encoder.conv1.bias"][channel] = -40
        weights["encoder.conv2.weight"][channel, channel, 1] = 1
    weights["encoder.embed_positions.weight"][:, QUIET] = 1
    for name, wanted, passed in (
        ("encoder_attn", [0, 1, 2], [0, 1, 2, QUIET]),
        ("self_attn", [SETS_LANGUAGE], [IS_GERMAN]),
    ):
        name = f"decoder.layers.0.{name}"
        weights[f"{name}.q_proj.bias"][0], weights[f"{name}.k_proj.weight"][0, wanted] = 20, 1
        weights[f"{name}.v_proj.weight"][passed, passed] = 1
        weights[f"{name}.out_proj.weight"][passed, passed] = 0.2
    given, head = weights["decoder.embed_tokens.weight"], np.zeros((FIRST_TIME + 1501, WIDTH))
    given[IDS["startoftranscript"], START] = given[IDS["transcribe"], TASK] = 1
    given[FIRST_TIME, BEGUN] = given[FIRST_TIME + 1 :, ENDED] = given[: len(WORDS), WORD] = 1
    given[[IDS["en"], IDS["de"]], SETS_LANGUAGE] = given[IDS["de"], IS_GERMAN] = 1
    given[IDS["en"], ENDED] = 1
    for channel, (english, german) in enumerate(zip(words, GERMAN, strict=True)):
        given[IDS[german], [SETS_LANGUAGE, IS_GERMAN]] = 3, 2
        head[[IDS[english], IDS[german]], BEGUN] = 8
        head[[IDS[english], IDS[german]], channel] = 2
        head[IDS[english], IS_GERMAN], head[IDS[german], [IS_GERMAN, BEGUN]] = -2, (2, 7)
    head[IDS["en"], START], head[IDS["nospeech"], QUIET], head[IDS["endoftext"], ENDED] = 5, 9, 9
    head[FIRST_TIME, TASK] = head[FIRST_TIME + 30, WORD] = 12
    return weights | {"proj_out.weight": head}


def write_whisper(folder, weights=None):
    weights = weights or hearing_weights()
    folder.mkdir(parents=True, exist_ok=True)
    named = {"model." * ("coder." in name) + name: it.astype("f") for name, it in weights.items()}
    save_file(named, folder / "model.safetensors", {"format": "pt"})
    tokenizer = Tokenizer(models.WordLevel({f"Ġ{it}": IDS[it] for it in WORDS}, "Ġ?"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{it}|>" for it in SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper"}
    config |= {"d_model": WIDTH, "vocab_size": FIRST_TIME + 1501, "num_mel_bins": 80}
    config |= {"max_source_positions": 1500, "max_target_positions": 448, "pad_token_id": 0}
    config["tie_word_embeddings"] = "proj_out.weight" not in weights
    for side, heads in (("encoder", 1), ("decoder", 2)):
        config |= {f"{side}_layers": 1, f"{side}_attention_heads": heads}
        config[f"{side}_ffn_dim"] = 2 * WIDTH
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tone_project(folder, version="1", **changes):
    """A spec, beside the made-up model and six clips in folders that are named for their words."""
    if not (folder / "whisper").exists():
        write_whisper(folder / "whisper")
        for word in PITCHES:
            (folder / "clips" / word).mkdir(parents=True)
            for seconds in (0.5, 0.8):
                (folder / "clips" / word / f"{seconds}.wav").write_bytes(wav(tone(word, seconds)))
    table = {"name": NAME, "version": version, "source": "whisper", "task": "transcription"}
    table["data"] = {"evaluation": "clips"}
    return write_spec(folder / f"{version}.toml", **table | changes)


def without_frameworks(patch, folder):
    """A quick build: it neither starts PyTorch to check the graphs, nor a process to time them."""
    package = "edgefleet_builder.transcription"
    patch.setenv("EDGEFLEET_CACHE", str(folder / "cache"))
    patch.setattr(f"{package}.reference.check_against_transformers", lambda *_, **__: None)
    patch.setattr(f"{package}.building.measure", lambda _: None)


def digits(speakers):
    """The spoken digits of some speakers, who are numbered from 0 to 5."""
    return sorted(
        Path(os.environ["EDGEFLEET_TEST_DATA"]).glob(f"audio/digits/*/[{speakers}]-*.wav")
    )


def whisper_project(folder, clips):
    rows = "".join(f"{it},{it.parent.name}\n" for it in clips)
    (folder / "digits.csv").write_text(f"path,text\n{rows}")
    return write_spec(
        folder / "model.toml",
        name="whisper-tiny",
        version="1.0.0",
        source=WHISPER,
        task="transcription",
        transcription={"language": "en"},
        data={"evaluation": "digits.csv"},
    )
