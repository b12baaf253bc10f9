"""A site's real models, all resident at once."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from substrate.registry.blueprints.sources import Source
from tests.real.conftest import MODELS
from tests.support.media import READINGS, label
from tests.support.servers import KEY, resident_bytes


@pytest.mark.parametrize(
    ("example", "arguments", "words"),
    [
        ("chat", [], ""),
        ("embed", [], "bay 3"),
        ("rerank", [], "2,500 kg"),
        ("transcribe", [READINGS[1]], "young man"),
        ("read_label", ["label.png"], "78315"),
    ],
)
def test_each_example_runs(site, tmp_path, example, arguments, words):
    label().save(tmp_path / "label.png")
    command = [sys.executable, Path(__file__).parents[2] / f"examples/{example}.py", *arguments]
    environment = os.environ | {"SUBSTRATE_BASE_URL": site.url, "SUBSTRATE_API_KEY": KEY}
    for _ in range(12):  # examples have budgets, which are rightly refused while other tests starve the server
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        if "BudgetError" not in result.stderr:
            break
        time.sleep(5)
    assert result.returncode == 0, result.stderr
    first_line = result.stdout.splitlines()[0]
    assert first_line
    assert words in first_line


def test_memory_is_the_weights_and_the_caches_in_use_and_little_more(site):
    """It comes last, when the other tests have had images and long recordings decoded."""
    blueprints = {name: Source(source).read() for name, source in MODELS.items()}
    weights = sum(plan.weights_bytes for each in blueprints.values() for plan in each.plans)
    generated = [trace for trace in site.traces(1) if trace["kind"] == "generate"]
    caches = sum(
        (x["input_tokens"] + x["output_tokens"]) // 16 * blueprints[x["model"]].plans[0].page_bytes for x in generated
    )
    assert resident_bytes(site) - weights - caches < 480e6
