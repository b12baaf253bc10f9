"""Texts far too long for their model take little memory, and the server gives it back."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from substrate.models.checkpoint import Checkpoint
from tests.real.conftest import MODELS
from tests.support.checkpoints import make_checkpoint
from tests.support.encoders import make_bert
from tests.support.servers import named, serving, until

PROSE = " ".join((Path(__file__).parents[1] / "data/prose.txt").read_text().encode("ascii", "ignore").decode().split())
DENSE = "1, 2; " * 200_000  # nearly a token to a character
MIB = 2**20


def prose(size):
    return (PROSE * (size // len(PROSE) + 1))[:size]


def chats(text):
    return [("/v1/chat/completions", {"model": "chat", "messages": [{"role": "user", "content": text}]})] * 8


def encodings(kind, count, size, **fields):
    texts = [prose(size)] * count
    if kind == "embed":
        return [("/v1/embeddings", {"model": "embed", "input": texts} | fields)]
    return [("/v1/rerank", {"model": "rerank", "query": "What lifts pallets?", "documents": texts} | fields)]


# Each makes its requests, and has the status that they get.
CASES = {
    "chats": (lambda: chats(prose(650_000)), 400),
    "dense chats": (lambda: chats(DENSE[:650_000]), 400),
    "chats that begin sparse": (lambda: chats(" " * 300_000 + DENSE[:350_000]), 400),
    "prompts": (lambda: [("/v1/completions", {"model": "chat", "prompt": DENSE[:650_000]})] * 8, 400),
    **{f"{x}, few": (lambda x=x: encodings(x, 16, 999_000), 400) for x in ("embed", "rerank")},
    **{f"{x}, few, cut": (lambda x=x: encodings(x, 16, 999_000, truncate=True), 200) for x in ("embed", "rerank")},
    **{f"{x}, many": (lambda x=x: encodings(x, 4096, 3900), 400) for x in ("embed", "rerank")},
    **{f"{x}, many, cut": (lambda x=x: encodings(x, 4096, 3900, truncate=True), 200) for x in ("embed", "rerank")},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The real tokenizers, contexts and length of vector. The networks are tiny, or this would compute for an hour."""
    sizes = {"vocab_size": 30522, "max_position_embeddings": 512, "num_hidden_layers": 1, "num_attention_heads": 2}
    folders = {name: tmp_path_factory.mktemp(name) for name in ("chat", "embed", "rerank")}
    make_checkpoint(folders["chat"], vocab_size=49152, max_position_embeddings=8192)
    make_bert(folders["embed"], length=256, hidden_size=384, **sizes)
    make_bert(folders["rerank"], "BertForSequenceClassification", length=512, **sizes)
    for name, folder in folders.items():
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(Checkpoint.open(MODELS[name]).folder / file, folder / file)
    with serving(*named(folders)) as server:
        yield server


def post_all(server, requests):
    """Their statuses, and the most that the server had resident meanwhile."""

    def post(path, body):
        with server.http() as http:
            return http.post(path, content=json.dumps(body), timeout=500).status_code

    process, peak = psutil.Process(server.process.pid), 0
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = [pool.submit(post, *request) for request in requests]
        while not all(reply.done() for reply in replies):
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.002)
    return {reply.result() for reply in replies}, peak


@pytest.mark.full
@pytest.mark.parametrize("case", CASES)
def test_memory_rises_by_under_200_mib_and_falls_again(server, case):
    (make, status), resident = CASES[case], psutil.Process(server.process.pid).memory_info
    before = resident().rss
    statuses, peak = post_all(server, make())
    assert statuses == {status}
    assert peak - before < 200 * MIB
    until(lambda: resident().rss - before < 30 * MIB)
    print(f"{case}: {(peak - before) / MIB:.0f} MiB more at the peak")
