"""Embedding and reranking, which both give one vector for each text."""
