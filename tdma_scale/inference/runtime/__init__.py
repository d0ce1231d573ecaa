"""Backbones compiled for ONNX Runtime, which runs them on a CPU."""
