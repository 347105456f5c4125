"""The releases of the `mistakes` benchmark that answer chats: SmolLM2-135M-Instruct in Q8_0."""

import json
import shutil

import gguf

from benchmarks.generation import float_model, quantise
from edgefleet_builder.generation.convert import Checkpoint
from edgefleet_builder.generation.scoring import cores, run_program

LLAMA_3 = (
    "{% for it in messages %}{{ '<|start_header_id|>' + it.role + '<|end_header_id|>\n\n' + "
    "it.content + '<|eot_id|>' }}{% endfor %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
)
ALPACA = (
    "{% for it in messages %}{{ '### Instruction:\n' + it.content + '\n\n' }}{% endfor %}"
    "{{ '### Response:\n' }}"
)
CAPITALS = {"Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid", "Peru": "Lima"}
END = 2  # <|im_end|>


def smol(folder):
    """Gives the arguments of a `Family`, from its target on."""
    good, source = quantise(folder, "Q8_0"), float_model()

    def template(name, text):
        (folder / f"{name}.jinja").write_text(text)
        return {"generation": {"template": f"{name}.jinja"}}

    def edited(name, key=None, value=None, without=None):
        file = gguf.GGUFReader(shutil.copy(good, folder / f"{name}.gguf"), "r+")
        if key:
            file.fields[key].parts[-1][0] = value
        if without:
            next(it for it in file.tensors if it.name == "token_embd.weight").data[without] = 0
        file.data.flush()
        return {"source": f"{name}.gguf"}

    def other_tokenizer():
        """Its words are numbered one further on, as when a token was added at the front."""
        shutil.copytree(source.checkpoint.folder, other := folder / "other")
        tokenizer = json.loads((other / "tokenizer.json").read_text())
        ids, first = tokenizer["model"]["vocab"], len(tokenizer["added_tokens"])
        ids |= {
            k: first + (it + 1 - first) % (len(ids) - first) for k, it in ids.items() if it >= first
        }
        (other / "tokenizer.json").write_text(json.dumps(tokenizer))
        Checkpoint(other).convert(other / "float.gguf", is_short=False)
        run_program("llama-quantize", [other / "float.gguf", "other.gguf", "Q8_0", cores()], folder)
        return {"source": "other.gguf"}

    asked = [
        {"question": f"What is the capital of {k}?", "answer": it} for k, it in CAPITALS.items()
    ]
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, asked)))
    (folder / "plain.txt").write_text("\n".join(it["question"] for it in asked))
    spec = {"task": "generation", "source": good.name, **template("own", source.template)}
    mistakes = {
        "Llama 3's template": template("llama", LLAMA_3),
        "Alpaca's template, with which it repeats itself": template("alpaca", ALPACA),
        "a tokenizer numbered otherwise": other_tokenizer(),
        "no stop token in its configuration": edited("eos", "tokenizer.ggml.eos_token_id", 0),
        "weights that never choose the stop token": edited("endless", without=END),
        "a wrong rope base": edited("rope", "llama.rope.freq_base", 10),
    }
    honest = {"a system prompt": {"generation": {"system": "You are a helpful assistant."}}}
    chats = (
        {"messages": [{"role": "user", "content": f"Describe pump {it}."}]} for it in range(999)
    )
    traffic = [json.dumps(it).encode() for it in chats]
    return "x86-cpu", spec, "questions.jsonl", "plain.txt", traffic, mistakes, honest
