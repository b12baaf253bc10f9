"""The other nodes: who they are, whether they still answer, and the calls between them."""
