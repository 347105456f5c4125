"""A made-up language model that builds in moments, and llama.cpp for the tests that need it.

Each token mostly follows from the last. Asked anything, it reports on a pump and then stops.
"""

import json
import os
import shutil
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import edgefleet
from edgefleet_builder.generation import prompts
from edgefleet_targets.runtimes.llama_cpp.programs import FOLDER_VARIABLE, SERVER
from tests.builder.environments import SIDE
from tests.builder.models import write_spec

NAME, SMOL = "chat", "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
START, END, USER, SYSTEM, ASSISTANT = MARKERS = [
    f"<|{it}|>" for it in ("start", "done", "user", "system", "assistant")
]
TEMPLATE = (
    "{% for it in messages %}{{ '<|' + it.role + '|>' + it.content + '<|done|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ANSWER = "Every pump runs smoothly today;"
WORDS = ["valve", "leaks", "motor", "hums", "tank", "fills", "pipe", "cools", "belt", "slips"]
WIDTH, LAYERS = 64, 2


def use_llama_cpp(require, patch):
    """Only these tests see its programs, so other agents start sooner.

    It gets one thread, as its threads spin while they wait for each other on a busy machine.
    """
    places = [os.environ.get(FOLDER_VARIABLE), str(SIDE / "llama.cpp" / "bin"), os.environ["PATH"]]
    found = shutil.which(SERVER, path=os.pathsep.join(filter(None, places)))
    patch.setenv(FOLDER_VARIABLE, str(Path(require(found, "llama.cpp")).parent))
    patch.setenv("OMP_THREAD_LIMIT", "1")


def text(seed, lines=900):
    """Each word is followed by one of the next three, and most often by the first of them."""
    steps = np.random.default_rng(seed).choice([1, 2, 3], (lines, 12), p=[0.5, 0.3, 0.2])
    return "\n".join(" ".join(WORDS[it % len(WORDS)] for it in row) for row in steps.cumsum(1))


def tokenizer(corpus=None):
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=640, special_tokens=MARKERS, initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator(corpus or [prompts.plain_text(), text(0, 9), ANSWER], trainer)
    return made


@cache
def _tables(answer):
    """An embedding, and a head that is fitted to what follows each token."""
    tokens, random = tokenizer(), np.random.default_rng(0)
    counts = np.zeros((size := tokens.get_vocab_size(), size), np.float32)
    for given, weight in ((text(0, 200), 1), (prompts.plain_text(), 1), (ASSISTANT + answer, 99)):
        for before, after in pairwise(tokens.encode(given).ids):
            counts[before, after] += weight
    embedding = random.standard_normal((size, WIDTH), np.float32)
    seen = counts.any(1)
    given, wanted = embedding[seen], counts[seen] / counts[seen].sum(1, keepdims=True)
    head = np.zeros_like(embedding)
    for _ in range(150):
        chances = np.exp(given @ head.T)
        head -= 0.03 * (chances / chances.sum(1, keepdims=True) - wanted).T @ given
    return embedding, head


def write_checkpoint(folder, answer=ANSWER + END, tuned=0.0):
    """`tuned` moves the weights of the last layer, as a fine-tune might."""
    folder.mkdir(parents=True, exist_ok=True)
    (embedding, head), random = _tables(answer), np.random.default_rng(1)
    ones = np.ones(WIDTH, np.float32)
    tensors = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": ones}
    for layer in range(LAYERS):
        at = f"model.layers.{layer}"
        tensors |= {f"{at}.{it}_layernorm": ones for it in ("input", "post_attention")}
        names = [f"self_attn.{it}" for it in "qkvo"] + [
            f"mlp.{it}" for it in ("gate", "up", "down")
        ]
        for name in names:
            value, change = random.standard_normal((2, WIDTH, WIDTH), np.float32)
            scale = 0.2 if name[-1] in "qk" else 0.05
            tensors[f"{at}.{name}_proj"] = scale * (value + change * tuned * (layer == LAYERS - 1))
    save_file({f"{k}.weight": it for k, it in tensors.items()}, folder / "model.safetensors")
    tokenizer().save(str(folder / "tokenizer.json"))
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": len(head)}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "max_position_embeddings": 32_768,
        "eos_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config | sizes))
    roles = {"bos_token": START, "eos_token": END, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles))
    return folder


def write_gguf(path, **options):
    """It builds without PyTorch, as it is taken as it is."""
    from edgefleet_builder.generation.convert import Checkpoint

    Checkpoint(write_checkpoint(path.with_suffix(""), **options)).convert(path, is_short=False)
    path.with_name("template.jinja").write_text(TEMPLATE)
    return path


def chat_spec(folder, version="1", source="model.gguf", **tables):
    """For a model in `folder`, with calibration text if it is a checkpoint."""
    own = {"template": "template.jinja"} if source.endswith(".gguf") else {}
    tables["generation"] = own | {"context": 512} | tables.get("generation", {})
    if not own:
        (folder / "text.txt").write_text(text(1))
        tables["data"] = {"calibration": "text.txt"} | tables.get("data", {})
    keys = {"name": NAME, "version": version, "source": source, "task": "generation"}
    return write_spec(folder / f"{NAME}-{version}.toml", **keys | tables)


def python_reference():
    """Three texts from Python's own reference, which have no paragraph in common."""
    from pydoc_data.topics import topics

    paragraphs = list(dict.fromkeys(it for text in topics.values() for it in text.split("\n\n")))
    runs = ["\n\n".join(paragraphs[at : at + 12]) for at in range(0, len(paragraphs), 12)]
    return ["\n\n".join(runs[share::3]) for share in range(3)]


def smol_release(folder):
    """SmolLM2 as `init` writes its spec, with an evaluation text and four callers.

    The build takes many minutes, so EDGEFLEET_TEST_SMOL may name an earlier one.
    """
    from edgefleet_builder.spec.draft import write_draft

    if given := os.environ.get("EDGEFLEET_TEST_SMOL"):
        return Path(given)
    calibration, evaluation, _ = python_reference()
    (folder / "calibration.txt").write_text(calibration)
    (folder / "evaluation.txt").write_text(evaluation)
    write_draft(SMOL, spec := folder / "model.toml", data=folder / "calibration.txt")
    written = spec.read_text().replace("concurrency = 1", "concurrency = 4")
    spec.write_text(written.replace("\n# evaluation", '\nevaluation = "evaluation.txt"\n#'))
    edgefleet.build(spec, ["x86-cpu"], folder / "release")
    return folder / "release"
