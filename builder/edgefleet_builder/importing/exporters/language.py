"""Asks Transformers about a language model: `python -m exporters.language`.

It reads request.json. It writes answers.json, with each chat's tokens and likeliest next tokens,
and for a text also weights.npz, which says how much each weight matters.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from . import answer_request

LISTED_TOKENS = 16
WINDOW, WINDOWS = 256, 24


def main(request: dict[str, Any]) -> None:
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(request["source"])
    model = AutoModelForCausalLM.from_pretrained(
        request["source"], dtype=torch.float32, use_safetensors=True, attn_implementation="eager"
    ).requires_grad_(False)
    answers = [_answer(model, tokenizer, request["template"], it) for it in request["chats"]]
    Path("answers.json").write_text(json.dumps(answers))
    if request["text"]:
        np.savez("weights.npz", allow_pickle=False, **_study(model, tokenizer, request["text"]))


def _answer(model: Any, tokenizer: Any, template: str, chat: dict[str, Any]) -> object:
    import torch
    from jinja2 import TemplateError

    try:
        prompt = tokenizer.apply_chat_template(
            chat["messages"],
            chat_template=template,
            add_generation_prompt=True,
            tokenize=False,
            **chat["chat_template_kwargs"],
        )
    except TemplateError:  # Some take no system message.
        return None
    tokens = tokenizer.encode(prompt, add_special_tokens=False)
    top = model(torch.tensor([tokens])).logits[0, -1].softmax(-1).topk(LISTED_TOKENS)
    listed = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    return {"prompt": prompt, "tokens": tokens, "next": listed}


def _study(model: Any, tokenizer: Any, text: str) -> dict[str, Any]:
    """Estimates each matrix's Fisher information, as its rows' factors times its columns'.

    Half its sum over the squared errors of the weights predicts the KL divergence that they cause.
    """
    import torch

    sums: dict[str, Any] = {}

    def watch(name: str) -> Any:
        def on_forward(module: Any, given: Any, output: Any) -> None:
            is_table = isinstance(module, torch.nn.Embedding)
            inputs = None if is_table else given[0].detach()[0].square()

            def on_backward(gradient: Any) -> None:
                squares = gradient[0].square()
                if inputs is None:
                    rows, columns = torch.ones(module.num_embeddings), squares.sum(0)
                else:
                    rows, columns = inputs.sum(1) @ squares, squares.sum(1) @ inputs
                sums[f"{name}/rows"] = sums.get(f"{name}/rows", 0) + rows
                sums[f"{name}/columns"] = sums.get(f"{name}/columns", 0) + columns

            output.requires_grad_().register_hook(on_backward)

        return on_forward

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.register_forward_hook(watch(f"{name}.weight"))
    start = tokenizer.encode("")[:1]
    tokens = tokenizer.encode(text, add_special_tokens=False)
    windows = [start + tokens[at : at + WINDOW] for at in range(0, len(tokens), WINDOW)][:WINDOWS]
    for window in windows:
        logits = model(torch.tensor([window]), use_cache=False).logits[0]
        drawn = torch.multinomial(logits.detach().softmax(-1), 1)[:, 0]
        torch.nn.functional.cross_entropy(logits, drawn, reduction="sum").backward()
    count = sum(map(len, windows))
    return {
        key: (it / (it.sum().clamp(min=1e-30) if key.endswith("/rows") else count)).numpy()
        for key, it in sums.items()
    }


if __name__ == "__main__":
    answer_request(main)
