"""Inference in stages of plain arrays, which ONNX Runtime can run, and between which inputs can come and go."""
