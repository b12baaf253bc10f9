"""The benchmarks take too long to run here, but each must at least start."""

import importlib
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "benchmarks"
WITH_OPTIONS = [
    ".".join(path.relative_to(FOLDER.parent).with_suffix("").parts)
    for path in sorted(FOLDER.rglob("*.py"))
    if "ArgumentParser(" in path.read_text()
]


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_a_benchmark_imports_and_explains_its_options(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module(name).main()
    assert capsys.readouterr().out.startswith("usage: ")
