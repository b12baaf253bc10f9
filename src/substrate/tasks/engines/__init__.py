"""The three ways in which jobs become steps: an encoder, a decoder with its cache, and an ONNX program's runner."""
