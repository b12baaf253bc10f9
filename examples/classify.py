"""Labels two reports, finds the names in a third, and labels a photo.

.venv/bin/substrate serve classify=distilbert/distilbert-base-uncased-finetuned-sst-2-english \\
  entities=dslim/bert-base-NER things=google/vit-base-patch16-224 --show-key
SUBSTRATE_API_KEY=sk-... .venv/bin/python examples/classify.py PHOTO
"""

import sys

from substrate import Client

if len(sys.argv) != 2:
    sys.exit(__doc__)

reports = ["The belt is stuck again.", "Every pallet came on time."]

with Client() as client:
    for report, result in zip(reports, client.classify("classify", reports), strict=True):
        print(f"{result.label} {result.top[0].score:.2f}: {report}")
    for entity in client.classify("entities", "Maria drives the Bosch order to Leipzig.").entities:
        print(f"{entity.label} from {entity.start} to {entity.end}: {entity.text}")
    for each in client.classify("things", image=sys.argv[1], top_k=3).top:
        print(f"{each.score:.2f} {each.label}")
