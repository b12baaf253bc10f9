"""An OpenAI-compatible server that computes for us."""
