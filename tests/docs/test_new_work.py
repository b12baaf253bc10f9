"""Makes the guide's edits in a copy of the source, and serves a rater from that."""

import re
import shutil

import pytest
import torch
import transformers
from tokenizers import Tokenizer

from tests.docs.pages import FENCE, ROOT
from tests.support.admin import ok, refusal
from tests.support.encoders import make_bert
from tests.support.servers import serving


def follow_the_guide(package):
    """Each block begins with its file. One of Python is all of that, and a diff has the lines that change."""
    for _, language, block in FENCE.findall((ROOT / "docs/guides/new-work.md").read_text()):
        name, _, code = block.removeprefix("# ").partition("\n")
        if language == "diff":
            hunks, code = code.split("@@\n"), (package / name).read_text()
            for hunk in hunks:
                old, new = ("".join(re.findall(rf"(?m)^[ {sign}](.*\n)", hunk)) for sign in "-+")
                assert code.count(old) == 1, f"{name} no longer has:\n{old}"
                code = code.replace(old, new)
        (package / name).write_text(code)


def test_the_guides_rater_answers_as_transformers_does_with_budgets_and_traces(tmp_path):
    follow_the_guide(shutil.copytree(ROOT / "src/substrate", tmp_path / "src/substrate"))
    folder = make_bert(tmp_path / "mood", "BertForSequenceClassification", problem_type="regression")
    reference = transformers.BertForSequenceClassification.from_pretrained(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    with serving(f"mood={folder}", PYTHONPATH=str(tmp_path / "src")) as server, server.http() as http:

        def rate(text, **fields):
            return http.post("/v1/rate", json={"model": "mood", "input": text} | fields)

        for text in "The belt is stuck", "?":
            tokens = tokenizer.encode(text).ids
            expected = reference(torch.tensor([tokens])).logits.item()
            reply = rate(text, budget_ms=60_000)
            assert ok(reply)["rating"] == pytest.approx(expected, abs=0.03)
            trace = server.trace(reply)
            assert (trace["kind"], trace["input_tokens"], trace["on_time"]) == ("rate", len(tokens), True)
        assert refusal(rate("x", budget_ms=0.001))[:2] == (503, "budget_unmeetable")
        assert refusal(rate("x" * 200))[:2] == (400, "context_length_exceeded")
        assert "/v1/rate" in refusal(http.post("/v1/embeddings", json={"model": "mood", "input": "x"}))[2]
