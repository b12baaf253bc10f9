"""The files that docs/guides/extending.md shows, put where it says and then run."""

import asyncio
import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from substrate.backends.contract import Span
from substrate.graph.evaluate import Given
from substrate.models.checkpoint import Checkpoint
from substrate.registry.blueprints import targets
from tests.support import architectures
from tests.support.checkpoints import BOS, EOS
from tests.support.programs import load_program, logits_of, random_tokens, reference, reference_logits, relative_error
from tests.support.servers import serving_here

PAGE = (Path(__file__).parents[2] / "docs" / "guides" / "extending.md").read_text()
FILES = dict(re.findall(r"^```python\n# (\S+)\.py\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL))


@pytest.fixture(autouse=True)
def in_place(tmp_path_factory, monkeypatch):
    """Each file's package looks in one more folder, so the source tree stays as it is."""
    assert len(FILES) == PAGE.count("```python")
    for path, code in FILES.items():
        package = importlib.import_module(".".join(["substrate", *Path(path).parent.parts]))
        folder = tmp_path_factory.mktemp("added")
        (folder / f"{Path(path).name}.py").write_text(code)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
    yield
    for path in FILES:
        sys.modules.pop(f"substrate.{path.replace('/', '.')}", None)


async def test_the_architecture_gives_transformers_logits_in_numpy_and_compiled(tmp_path, monkeypatch, device):
    monkeypatch.setitem(architectures.SETTINGS, "starcoder2", {"sliding_window": 21})
    folder, tokens = architectures.save_model(tmp_path, "starcoder2"), random_tokens(70)
    evaluated = reference_logits(folder, tokens)
    assert relative_error(evaluated, architectures.their_logits(architectures.their_model(folder), tokens)) < 1e-4
    assert relative_error(await logits_of(device, load_program(folder), tokens, chunk=27), evaluated) < 0.05


async def test_the_back_end_answers_on_a_node(bert, monkeypatch):
    from substrate.registry.blueprints.plain import PlainBlueprint

    texts = [[BOS, *random_tokens(count, count), EOS] for count in (3, 40, 9)]
    expected = np.vstack([reference(bert, Given(tokens)) for tokens in texts])
    monkeypatch.setattr(
        targets, "read_checkpoint", lambda checkpoint, weights, *_, **__: PlainBlueprint(checkpoint, weights)
    )
    async with serving_here(embed=bert) as inside:
        response = await inside.http.post("/v1/embeddings", json={"model": "embed", "input": texts})
        vectors = [each["embedding"] for each in response.json()["data"]]
        np.testing.assert_allclose(vectors, expected, atol=1e-6)  # which no compiled program comes near
        assert (await inside.trace(response.headers["x-request-id"]))["outcome"] == "answered"


async def test_the_back_ends_step_pauses_and_goes_on(bert, device):
    from substrate.registry.blueprints.plain import PlainBlueprint

    blueprint, spans = PlainBlueprint(Checkpoint.open(str(bert)), "int8"), [Span([1, 2]), Span([3])]
    (program := blueprint.load(blueprint.build(), 0).in_engine.make().runners[0].program).load()
    running = asyncio.create_task(device.run(step := program.prepare(spans)))
    await asyncio.sleep(0)
    device.pause()
    assert not await running
    assert await device.run(step)
    np.testing.assert_array_equal(step.output(), np.vstack([reference(bert, Given(span.tokens)) for span in spans]))
