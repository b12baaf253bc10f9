"""Finds the objects in a photo, and draws their boxes.

.venv/bin/substrate serve detect=facebook/detr-resnet-50 --show-key
SUBSTRATE_API_KEY=sk-... .venv/bin/python examples/detect.py PHOTO DRAWN.jpg
"""

import sys

from substrate import Client, draw

if len(sys.argv) != 3:
    sys.exit(__doc__)

with Client() as client:
    objects = client.detect("detect", sys.argv[1], threshold=0.9)
for each in objects:
    print(f"{each.label} {each.score:.2f} at {each.box}")
draw(sys.argv[1], objects).save(sys.argv[2])
