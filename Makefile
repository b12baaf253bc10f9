PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-full lint benchmark

run: .venv/.server
	exec $(BIN)/substrate serve chat=HuggingFaceTB/SmolLM2-360M-Instruct --show-key $(ARGS)

test: lint
	$(BIN)/pytest -m "not full" $(ARGS)

test-full: lint
	$(BIN)/pytest $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

benchmark: .venv/.benchmark
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m benchmarks.generation $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra, renewed when the dependencies change.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[server,$*]"
	touch $@
