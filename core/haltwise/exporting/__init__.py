"""From a model to ONNX graphs that stay adaptive."""
