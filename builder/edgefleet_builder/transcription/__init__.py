"""Builds a Whisper model for ONNX Runtime.

a checkpoint -> two graphs in float -> checked against Transformers -> a recipe -> an artifact
"""
