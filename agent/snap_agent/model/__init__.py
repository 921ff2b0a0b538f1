"""Model metadata, graph lookup and ONNX inference."""
