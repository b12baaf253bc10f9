PYTHON ?= python3
BIN := .venv/bin
SPEECH := /usr/share/pocketsphinx/test/data
CLIENTS := .venv/triton/installed .venv/openpi/installed
GRPCURL := $(BIN)/grpcurl
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: run test test-full lint benchmark

run: .venv/.server
	exec $(BIN)/substrate serve chat=HuggingFaceTB/SmolLM2-360M-Instruct \
		embed=sentence-transformers/all-MiniLM-L6-v2 --show-key $(ARGS)

test: lint | $(SPEECH) $(CLIENTS)
	$(PYTEST) -m "not full" $(ARGS)

test-full: lint | $(SPEECH) $(CLIENTS) $(GRPCURL)
	$(PYTEST) $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

BENCHMARK ?= generation
benchmark: .venv/.benchmark | $(SPEECH)
	ORT_DISABLE_TELEMETRY=1 PATH="$(CURDIR)/$(BIN):$$PATH" python -m benchmarks.$(BENCHMARK) $(ARGS)

# Recorded speech, from Debian.
$(SPEECH): SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
$(SPEECH):
	$(SUDO) apt-get update
	$(SUDO) apt-get install --yes --no-install-recommends pocketsphinx-testdata

# These stock clients need an older protobuf or NumPy than the server does, so each has an environment of its own.
triton := "tritonclient[grpc,http]>=2.75,<3"
openpi := "openpi-client>=0.1.2,<0.2" typing_extensions
$(CLIENTS): .venv/%/installed: | $(BIN)/python
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install $($*)
	touch $@

# The one on the PATH, or else conda-forge's.
$(GRPCURL): | $(BIN)/python
	command -v grpcurl || micromamba create --yes --prefix $(CURDIR)/.venv/grpcurl --channel conda-forge grpcurl
	ln -s "$$(command -v grpcurl || echo $(CURDIR)/.venv/grpcurl/bin/grpcurl)" $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.test .venv/.benchmark: MORE := ,convert

# One stamp for each extra, renewed when the dependencies change.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[server,$*$(MORE)]"
	touch $@
