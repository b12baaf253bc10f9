"""A customer's own ONNX model: named tensors in, named tensors out."""
