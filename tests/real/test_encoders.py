"""Real embedding models, classifiers and a reranker against transformers in float32."""

from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

from substrate import Client
from tests.real.conftest import MODELS
from tests.support.admin import ok
from tests.support.servers import KEY, serving
from tests.support.text_encoders import through_dense

GRANITE = "ibm-granite/granite-embedding-small-english-r2"
DISTILUSE = "sentence-transformers/distiluse-base-multilingual-cased-v2"
PARAGRAPHS = [text for text in (Path(__file__).parents[1] / "data/prose.txt").read_text().split("\n") if text]
TEXTS = [
    *PARAGRAPHS,
    " ".join(PARAGRAPHS),
    "",
    *("a", "?", "!", "ok", "Where is it?"),
    "query: Où est le chariot élévateur ? 叉车在哪里 🙂",
    "SKU 88-1204/B",
]


LONG = "".join(f"{n}. {text}\n" for n in range(99) for text in PARAGRAPHS)


def mean(states):
    return states.mean(0)


def first(states):
    return states[0]


def assert_agrees(server, source, length, pooled=mean, texts=TEXTS):
    with Client(api_key=KEY, base_url=server.url) as client:
        ours = np.array(client.embed("embed", texts, truncate=True))
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(source),
        transformers.AutoModel.from_pretrained(source, dtype=torch.float32),
    )
    for text, vector in zip(texts, ours, strict=True):
        with torch.no_grad():
            states = model(**tokenizer(text, truncation=True, max_length=length, return_tensors="pt")).last_hidden_state
        assert torch.cosine_similarity(pooled(states[0]), torch.tensor(vector), dim=0) >= 0.999, text[:100]
    return ours


def test_minilm_has_transformers_vectors(site):
    np.testing.assert_allclose(np.linalg.norm(assert_agrees(site, MODELS["embed"], 256), axis=1), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("source", "length"),
    [
        pytest.param("intfloat/e5-small-v2", 512, marks=pytest.mark.full),
        pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 128, marks=pytest.mark.full),
        pytest.param("sentence-transformers/all-mpnet-base-v2", 384, marks=pytest.mark.full),
        pytest.param("FacebookAI/roberta-base", 512, marks=pytest.mark.full),
        pytest.param("FacebookAI/xlm-roberta-base", 512, marks=pytest.mark.full),
    ],
)
def test_other_models_have_transformers_vectors(source, length):
    with serving(f"embed={source}") as server:
        assert_agrees(server, source, length)


@pytest.mark.full
def test_granite_has_transformers_vectors_up_to_its_8192_tokens():
    with serving(f"embed={GRANITE}") as server:
        assert_agrees(server, GRANITE, 8192, first, [*TEXTS, LONG])


@pytest.mark.full
def test_a_model_with_a_dense_layer_has_transformers_vectors():
    with serving(f"embed={DISTILUSE}") as server:
        folder = Path(huggingface_hub.hf_hub_download(DISTILUSE, "2_Dense/config.json")).parent
        assert_agrees(server, DISTILUSE, 128, lambda x: torch.tensor(through_dense(x.mean(0).numpy(), folder)))


@pytest.mark.full
def test_a_classifier_of_texts_gives_transformers_labels():
    source, texts = (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        [*TEXTS[:5], *TEXTS[-8:], "A bad crate."],
    )
    with serving(f"mood={source}") as server, server.http() as http:
        rows = ok(http.post("/v1/classify", json={"model": "mood", "input": texts}))["data"]
    for ours, theirs in zip(rows, transformers.pipeline("text-classification", source)(texts), strict=True):
        assert (ours["label"], max(ours["probs"])) == (theirs["label"], pytest.approx(theirs["score"], abs=0.08))


@pytest.mark.full
def test_entities_are_transformers_after_emoji_and_accents():
    source = "dslim/bert-base-NER"
    texts = [
        "🙂🚚 Café déjà vu: Zoë Müller of Siemens flew from São Paulo to New York.",
        "👩‍🔧 Wolfgang Schwarzenegger left Bosch in Düsseldorf.",
        "nothing here",
    ]
    with serving(f"ner={source}") as server, server.http() as http:
        rows = ok(http.post("/v1/classify", json={"model": "ner", "input": texts}))["data"]
    find = transformers.pipeline("token-classification", source, aggregation_strategy="first")
    for text, row in zip(texts, rows, strict=True):
        expected = [(x["entity_group"], x["start"], x["end"], text[x["start"] : x["end"]]) for x in find(text)]
        assert [(x["label"], x["start"], x["end"], x["text"]) for x in row["entities"]] == expected
    assert "São Paulo" in [each["text"] for each in rows[0]["entities"]]


@pytest.mark.parametrize("query", ["How heavy a load can the forklift lift?", "When is the loading dock open?"])
def test_the_reranker_has_transformers_order(site, query):
    documents = [
        "The forklift in bay 3 is rated for loads of up to 2,500 kg.",
        "Forklift drivers must renew their licence every three years.",
        "The loading dock opens at six and closes at ten in the evening.",
        "Heavy loads go on the lowest shelf of the rack.",
        "The canteen is open from noon until two.",
        "Never stand under a raised load, and keep the dock clear.",
    ]
    pairs = transformers.AutoTokenizer.from_pretrained(MODELS["rerank"])([query] * 6, documents, padding=True)
    with torch.no_grad():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(MODELS["rerank"])
        logits = model(**pairs.convert_to_tensors("pt")).logits[:, 0]
    with Client(api_key=KEY, base_url=site.url) as client:
        indices, scores = zip(*client.rerank("rerank", query, documents), strict=True)
    assert list(indices) == logits.argsort(descending=True).tolist()
    np.testing.assert_allclose(torch.tensor(scores).logit(), logits[list(indices)], atol=0.15)
