"""Finds the note that is closest in meaning to a question.

make run
SUBSTRATE_API_KEY=sk-... .venv/bin/python examples/embed.py
"""

from substrate import Client

notes = ["The canteen closes at two.", "Forklifts are charged in bay 3.", "Visitors must wear a vest."]

with Client() as client:
    vectors = client.embed("embed", notes)
    question = client.embed("embed", "Where do I plug in the lift truck?")

# This model's vectors have length 1, so their dot product is their cosine.
cosines = [sum(a * b for a, b in zip(question, vector, strict=True)) for vector in vectors]
for cosine, note in sorted(zip(cosines, notes, strict=True), reverse=True):
    print(f"{cosine:.2f}  {note}")
