"""Writes a Transformers tokenizer into a GGUF file. The build then checks that both agree."""

import json
import re
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from edgefleet_builder.data.files import read_document
from edgefleet_common.errors import InputError

Json = dict[str, Any]

# llama.cpp knows each way of splitting text by a name. The first whose sign shows is taken.
SPLITTERS = (
    (r"\\p{Lu}\\p{Lt}.*\\p{N}{1,3}", "gpt-4o"),
    (r"\\p{Lu}\\p{Lt}", "tekken"),
    (r"\\p{N}{1,3}", "llama-bpe"),
    (r"\\p{N}\|", "qwen2"),
    (r'"Digits"', "smollm"),
    (r"", "gpt-2"),
)


def optional(path: Path) -> Json:
    found = read_document(path) if path.is_file() else {}
    if not isinstance(found, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return found


def token_ids(tokenizer: Json) -> dict[str, int]:
    added = {it["content"]: it["id"] for it in tokenizer.get("added_tokens") or ()}
    return dict(tokenizer["model"]["vocab"]) | added


def named_token(folder: Path, role: str) -> str | None:
    """The text of the token that the tokenizer names as its bos, eos or unk."""
    named = optional(folder / "special_tokens_map.json") | optional(
        folder / "tokenizer_config.json"
    )
    token = named.get(f"{role}_token")
    return token.get("content") if isinstance(token, dict) else token


def write_vocabulary(writer: GGUFWriter, folder: Path, rows: int) -> None:
    """`rows` is how many tokens the model has weights for."""
    if not (tokenizer := optional(folder / "tokenizer.json")):
        raise InputError(f"{folder} has no tokenizer.json. Save the tokenizer beside the model.")
    if tokenizer["model"].get("type", "BPE") != "BPE":
        raise InputError("Its tokenizer is not of the kind BPE. Give a GGUF file instead.")
    ids = token_ids(tokenizer)
    if (needed := max(tokenizer["model"]["vocab"].values()) + 1) > rows:
        raise InputError(
            f"Its tokenizer has {needed:,} tokens, and the model has weights for {rows:,}. "
            "Put the model's own tokenizer.json beside it."
        )
    by_id = {number: text for text, number in ids.items()}
    tokens = [by_id.get(it, f"[PAD{it}]") for it in range(rows)]
    merges = [it.split(" ") if isinstance(it, str) else it for it in tokenizer["model"]["merges"]]
    kinds = _kinds(tokenizer, tokens, by_id)
    if tokenizer["model"].get("byte_fallback"):
        _write_pieces(writer, tokenizer, tokens, kinds, merges)
    else:
        splitter = json.dumps(tokenizer.get("pre_tokenizer"))
        signs = ((sign.replace("{", r"\{"), name) for sign, name in SPLITTERS)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(next(name for sign, name in signs if re.search(sign, splitter)))
        writer.add_token_list(tokens)
        writer.add_token_merges([" ".join(it) for it in merges])
    writer.add_token_types(kinds)
    _write_roles(writer, folder, tokenizer, ids)


def _kinds(tokenizer: Json, tokens: list[str], by_id: dict[int, str]) -> list[TokenType]:
    added = {it["id"]: it for it in tokenizer.get("added_tokens") or ()}
    has_bytes = tokenizer["model"].get("byte_fallback")

    def kind(number: int, text: str) -> TokenType:
        if has_bytes and re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            return TokenType.BYTE
        if number in added:
            is_marker = added[number].get("special") or re.fullmatch(r"<\|.+\|>", text)
            return TokenType.CONTROL if is_marker else TokenType.USER_DEFINED
        return TokenType.NORMAL if number in by_id else TokenType.UNUSED

    return [kind(*it) for it in enumerate(tokens)]


def _write_pieces(
    writer: GGUFWriter,
    tokenizer: Json,
    tokens: list[str],
    kinds: list[TokenType],
    merges: list[list[str]],
) -> None:
    """As SentencePiece has them: a piece that is merged earlier has a higher score."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(
        [
            text.replace("\u2581", " ") if kind == TokenType.USER_DEFINED else text
            for text, kind in zip(tokens, kinds, strict=True)
        ]
    )
    writer.add_token_scores([-float(ranks.get(it, len(merges))) for it in tokens])
    steps = json.dumps([tokenizer.get("normalizer"), tokenizer.get("pre_tokenizer")])
    writer.add_add_space_prefix('"Prepend"' in steps or '"always"' in steps)


def _write_roles(writer: GGUFWriter, folder: Path, tokenizer: Json, ids: dict[str, int]) -> None:
    start, end, unknown = (named_token(folder, it) for it in ("bos", "eos", "unk"))
    if end not in ids:
        raise InputError(f"{folder}/tokenizer_config.json names no eos_token of its tokenizer.")
    writer.add_eos_token_id(ids[end])
    writer.add_bos_token_id(ids.get(start or "", ids[end]))  # Or llama.cpp would guess one.
    if unknown in ids:
        writer.add_unk_token_id(ids[unknown])
    added = json.dumps(tokenizer.get("post_processor"))
    writer.add_add_bos_token(start is not None and json.dumps(start) in added)
    strips = any(it.get("rstrip") for it in tokenizer.get("added_tokens") or ())
    if strips and {"</s>", "<s>", "<unk>", "<|endoftext|>"} <= ids.keys():
        writer.add_name("phi3")  # By this name, llama.cpp drops the space after a marker.
