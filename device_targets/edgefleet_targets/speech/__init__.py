"""Turns speech into text with a Whisper model: an encoder and a decoder, on ONNX Runtime."""
