"""Writes the ONNX graph from a checkpoint's tensors, without torch."""
