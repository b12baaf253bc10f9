"""Puts search results in order of relevance, or leaves them as they are if that would take too long.

.venv/bin/substrate serve rerank=cross-encoder/ms-marco-MiniLM-L6-v2 --show-key
SUBSTRATE_API_KEY=sk-... .venv/bin/python examples/rerank.py
"""

from substrate import Client

found = [
    "Forklift drivers must renew their licence every three years.",
    "Heavy loads go on the lowest shelf.",
    "The forklift in bay 3 is rated for 2,500 kg.",
]

with Client() as client:
    unranked = [(index, 0.0) for index in range(len(found))]
    ranked = client.rerank(
        "rerank", "How much can the forklift carry?", found, budget_ms=2000, fallback=lambda: unranked
    )

for index, score in ranked:
    print(f"{score:.3f}  {found[index]}")
