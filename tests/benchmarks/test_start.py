"""What is quick to check of the benchmarks. Those that start a server or compile a model are in test_smoke.py."""

import importlib
import re
from pathlib import Path

import pytest

from benchmarks import chart, grid, second_opinion
from tests.support.checkpoints import make_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.programs import reference_logits

ROOT = Path(__file__).parents[2]
BENCHMARKS = [path.stem for path in sorted(ROOT.glob("benchmarks/*.py")) if '"__main__"' in path.read_text()]
ON_A_GPU = {"gpu", "seeded_server"}  # tests/cuda/test_benchmark.py runs the first, which starts the second


def test_every_benchmark_has_a_smoke_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert set(BENCHMARKS) - set(re.findall(r"\brun\(\s*(\w+),", tests)) == ON_A_GPU


@pytest.mark.parametrize("name", [*BENCHMARKS, "soak.__main__"])
def test_a_benchmark_imports_and_explains_its_options(name, run, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(importlib.import_module(f"benchmarks.{name}"), "--help", prints="")
    assert capsys.readouterr().out.startswith("usage: ")


def test_an_unknown_scenario_is_refused_before_any_is_run(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["grid", "hop", "skip"])
    with pytest.raises(SystemExit, match="2"):
        grid.main()
    printed, error = capsys.readouterr()
    assert not printed
    assert "there is no skip; there are hop, " in error


def test_the_chart_is_drawn(run, monkeypatch, tmp_path):
    monkeypatch.setattr(chart, "CHART", tmp_path / "chart.svg")
    run(chart, prints="")
    assert re.search(r">[\d.]+×</text>", chart.CHART.read_text())


def test_a_second_opinion_fails_only_if_it_differs(run, monkeypatch, tmp_path):
    """Neither llama.cpp nor its converter is run: the graph in NumPy stands in, on a file that is written here."""
    write_gguf(tmp_path / "model.gguf", make_checkpoint(tmp_path), "F32")
    monkeypatch.setattr(second_opinion, "save_converted_families", lambda _: {"llama": tmp_path})
    monkeypatch.setattr(second_opinion, "llama_logits", reference_logits)
    run(second_opinion, prints="llama # # #")
    monkeypatch.setattr(second_opinion, "llama_logits", lambda *given: 1.01 * reference_logits(*given))
    with pytest.raises(SystemExit, match="disagrees on llama"):
        run(second_opinion, prints="")
