"""Operators for ONNX Runtime, which loads this module's file. It has nothing for Python."""
