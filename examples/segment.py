"""Finds the objects in a photo, and then the outline of each.

.venv/bin/substrate serve detect=facebook/detr-resnet-50 segment=facebook/sam2.1-hiera-tiny --show-key
SUBSTRATE_API_KEY=sk-... .venv/bin/python examples/segment.py PHOTO DRAWN.jpg
"""

import sys

from substrate import Client, draw

if len(sys.argv) != 3:
    sys.exit(__doc__)

with Client() as client:
    objects = client.detect("detect", sys.argv[1], threshold=0.9)
    masks = client.segment("segment", sys.argv[1], boxes=objects)
for each, mask in zip(objects, masks, strict=True):
    print(f"{each.label}: {mask.array.sum()} pixels")
draw(sys.argv[1], masks).save(sys.argv[2])
