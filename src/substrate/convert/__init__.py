"""Turns the checkpoints that the compiler does not take into ONNX files. Only its own process imports PyTorch."""
