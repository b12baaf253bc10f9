"""Streams an answer, or says at once that there is none.

make run
SUBSTRATE_API_KEY=sk-... .venv/bin/python examples/chat.py
"""

from substrate import Client

with Client() as client:
    question = "What is a forklift for?"
    for piece in client.stream("chat", question, max_tokens=60, budget_ms=1000, fallback=lambda: "Ask again later."):
        print(piece, end="", flush=True)
    print()
