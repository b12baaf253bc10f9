PYTHON ?= python3
BIN := .venv/bin
SPEECH := /usr/share/pocketsphinx/test/data
CLIENTS := .venv/triton/installed .venv/openpi/installed
FRAMEWORKS := .venv/frameworks/installed
NODE_CLIENT := .venv/node/installed
GRPCURL := $(BIN)/grpcurl
HELM := $(BIN)/helm
NATS := /usr/sbin/nats-server
TEST_TOOLS := $(SPEECH) $(NATS) /usr/sbin/mosquitto /usr/bin/chromium /usr/bin/promtool /usr/bin/qemu-aarch64
SYSTEM_TOOLS := /usr/sbin/bird /bin/ip /usr/bin/strace /usr/bin/systemd-analyze
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

# The installs wait for the network and the disk, so they go side by side.
MAKEFLAGS += --jobs=3

.PHONY: run grid test test-full lint benchmark

run: .venv/.server
	exec $(BIN)/substrate serve chat=HuggingFaceTB/SmolLM2-360M-Instruct \
		embed=sentence-transformers/all-MiniLM-L6-v2 --show-key $(ARGS)

grid: .venv/.server | $(NATS)
	exec $(BIN)/python deploy/local_grid.py $(ARGS)

test: lint | $(TEST_TOOLS) $(CLIENTS) $(HELM)
	$(PYTEST) -m "not full" $(ARGS)

test-full: lint | $(TEST_TOOLS) $(CLIENTS) $(HELM) $(GRPCURL) $(SYSTEM_TOOLS) $(FRAMEWORKS) $(NODE_CLIENT)
	$(PYTEST) $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

BENCHMARK ?= generation
benchmark: .venv/.benchmark | $(SPEECH)
	ORT_DISABLE_TELEMETRY=1 PATH="$(CURDIR)/$(BIN):$$PATH" python -m benchmarks.$(BENCHMARK) $(ARGS)

# From Debian. It starts a server that it installs, and that is undone: the tests and `make grid` start their own.
$(SPEECH): PACKAGE := pocketsphinx-testdata
$(NATS): PACKAGE := nats-server
$(NATS): SERVICE := nats-server
/usr/sbin/mosquitto: PACKAGE := mosquitto
/usr/sbin/mosquitto: SERVICE := mosquitto
/usr/bin/chromium: PACKAGE := chromium
/usr/bin/promtool: PACKAGE := prometheus
/usr/bin/promtool: SERVICE := prometheus
/usr/bin/qemu-aarch64: PACKAGE := qemu-user
/usr/sbin/bird: PACKAGE := bird2
/usr/sbin/bird: SERVICE := bird
/bin/ip: PACKAGE := iproute2
/usr/bin/strace: PACKAGE := strace
/usr/bin/systemd-analyze: PACKAGE := systemd
$(TEST_TOOLS) $(SYSTEM_TOOLS): SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
$(TEST_TOOLS) $(SYSTEM_TOOLS):
	flock Makefile $(SUDO) sh -c "apt-get update && apt-get install --yes --no-install-recommends $(PACKAGE)"
	$(if $(and $(SERVICE),$(wildcard /run/systemd/system)),$(SUDO) systemctl disable --now $(SERVICE))

# Stock clients pin their own protobuf, NumPy and more, so they are kept out of the server's environment.
triton := "tritonclient[grpc,http]>=2.75,<3"
openpi := "openpi-client>=0.1.2,<0.2" typing_extensions
frameworks := "langchain-openai>=1.8,<2" "litellm>=1.115,<2" "openai-agents>=0.28,<0.29"
$(CLIENTS) $(FRAMEWORKS): .venv/%/installed: | $(BIN)/python
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install $($*)
	touch $@

# OpenAI's client needs a newer Node than Debian's.
$(NODE_CLIENT): | $(BIN)/python
	micromamba create --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge nodejs=22
	PATH="$(CURDIR)/$(@D)/bin:$$PATH" npm install --prefix $(@D)/client --no-package-lock --ignore-scripts \
		--no-audit --no-fund openai@7 zod@4
	touch $@

# The one on the PATH, or else conda-forge's.
$(GRPCURL): PACKAGE := grpcurl
$(HELM): PACKAGE := kubernetes-helm
$(GRPCURL) $(HELM): | $(BIN)/python
	command -v $(@F) || micromamba create --yes --prefix $(CURDIR)/.venv/$(@F) \
		--override-channels --channel conda-forge $(PACKAGE)
	ln -sf "$$(command -v $(@F) || echo $(CURDIR)/.venv/$(@F)/bin/$(@F))" $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.test .venv/.benchmark: MORE := ,convert

# One stamp for each extra, renewed when the dependencies change.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[server,$*$(MORE)]"
	touch $@
