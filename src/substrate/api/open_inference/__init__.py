"""The Open Inference Protocol, version 2, with what clients of Triton expect on top of it."""
