"""Writes a random checkpoint of each family, with Transformers: `make_families.py FOLDER`."""

import sys

import torch
import transformers

SIZES = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16}
LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "short_factor": [1, 1, 2, 2, 3, 3], "long_factor": [9] * 6}
FAMILIES = {
    "llama": {
        "rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 64, "rope_theta": 500.0}
    },
    "mistral": {"head_dim": 32},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "gemma": {"head_dim": 32},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "phi3": {
        "original_max_position_embeddings": 4096,
        "rope_parameters": LONG | {"rope_theta": 10_000.0, "partial_rotary_factor": 0.75},
    },
}

for family, changes in FAMILIES.items():
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.to(torch.bfloat16).save_pretrained(f"{sys.argv[1]}/{family}", max_shard_size="500KB")
