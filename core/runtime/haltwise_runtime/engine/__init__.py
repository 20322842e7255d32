"""The driver of exports: the halting loop in NumPy, over graphs that ONNX Runtime runs."""
