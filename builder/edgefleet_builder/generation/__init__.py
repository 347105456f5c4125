"""Builds a language model for llama.cpp.

a checkpoint -> GGUF in FP16 -> checked against Transformers -> bits for each tensor -> an artifact

The weights depend on neither the template nor the system prompt. Those go into the manifest.
"""
