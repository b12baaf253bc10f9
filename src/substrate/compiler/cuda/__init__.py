"""The compiler's last passes for an NVIDIA GPU: the same lowered and fused graph, written as Triton."""
