"""ONNX Runtime, with a process for each program, which signals pause and which may crash alone."""
