"""The models in memory: each version's life, how it is loaded, and which of them stay."""
