ifneq ($(shell uname -s),Linux)
$(error the server and its tests run on Linux only; the SDK runs anywhere, with `pip install .`)
endif

PYTHON ?= python3
BIN := .venv/bin
SPEECH := /usr/share/pocketsphinx/test/data
CLIENTS := .venv/triton/installed .venv/openpi/installed
FRAMEWORKS := .venv/frameworks/installed
CHDB := .venv/chdb/installed
LEROBOT := .venv/lerobot/installed
NODE_CLIENT := .venv/node/installed
# Ubuntu's package of Chromium only fetches a snap, which cannot see the tests' files.
BROWSER := $(if $(filter ubuntu,$(shell . /etc/os-release && echo $$ID $$ID_LIKE)),.venv/chromium/installed,chromium)
TEST_PROGRAMS := nats-server clickhouse-server mosquitto promtool qemu-aarch64 openssl gcc espeak-ng
FULL_PROGRAMS := bird ip strace systemd-analyze git
PEER_PROGRAMS := cmake g++
# One more than two cores, since tests often wait for a server.
PYTEST := $(BIN)/pytest --numprocesses 3 --dist loadfile

# The installs wait for the network and the disk, so they go side by side.
MAKEFLAGS += --jobs=3

.PHONY: run grid test test-full lint benchmark soak chromium $(TEST_PROGRAMS) $(FULL_PROGRAMS) $(PEER_PROGRAMS)

run: .venv/.server
	exec $(BIN)/substrate serve $(if $(findstring --config,$(ARGS)),,--config examples/site.toml) --show-key $(ARGS)

grid: .venv/.server | nats-server
	exec $(BIN)/python deploy/local_grid.py $(ARGS)

test test-full: lint | $(TEST_PROGRAMS) $(BROWSER) $(SPEECH) $(CLIENTS)

test:
	$(PYTEST) -m "not full" $(ARGS)

test-full: | $(FULL_PROGRAMS) $(FRAMEWORKS) $(CHDB) $(LEROBOT) $(NODE_CLIENT) $(BIN)/grpcurl $(BIN)/helm
	$(PYTEST) $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

BENCHMARK ?= generation
benchmark: .venv/.benchmark | $(PEER_PROGRAMS) nats-server clickhouse-server $(SPEECH) $(if $(filter robots,$(BENCHMARK)),$(LEROBOT))
	ORT_DISABLE_TELEMETRY=1 PATH="$(CURDIR)/$(BIN):$$PATH" python -m benchmarks.$(BENCHMARK) $(ARGS)

soak: .venv/.test | nats-server $(SPEECH)
	ORT_DISABLE_TELEMETRY=1 $(BIN)/python -m benchmarks.soak $(ARGS)

# Python's packages. Each set has a stamp, which is renewed when the dependencies change.
.venv/.server: EXTRAS := server
.venv/.test: EXTRAS := server,convert,speech,lerobot,test
.venv/.benchmark: EXTRAS := server,convert,speech,lerobot,test,benchmark
.venv/.server .venv/.test .venv/.benchmark: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[$(EXTRAS)]"
	touch $@

# The target is pip because a venv that failed half way has a python too.
$(BIN)/pip: PACKAGES := python3-venv
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
		|| $(call fail,$(PYTHON) is not Python 3.11 or newer; name one as in: make run PYTHON=python3.11)
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || $(from_debian)
	$(PYTHON) -m venv .venv

# Stock clients pin their own protobuf, NumPy and more, so they are kept out of the server's environment.
triton := "tritonclient[grpc,http]>=2.75,<3"
openpi := "openpi-client>=0.1.2,<0.2" typing_extensions
frameworks := "langchain-openai>=1.8,<2" "litellm>=1.115,<2" "openai-agents>=0.28,<0.29" \
	"langchain-text-splitters>=1,<2" "llama-index-core>=0.14,<1" "llama-index-embeddings-openai-like>=0.2,<1" \
	"langchain-anthropic>=1.9,<2" "llama-index-postprocessor-cohere-rerank>=0.10,<1" "cohere>=6.1,<8" \
	"lm-eval[api]>=0.4.13,<0.5"
chdb := "chdb>=4.6,<5"
$(CLIENTS) $(FRAMEWORKS) $(CHDB): .venv/%/installed: | $(BIN)/pip
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install $($*)
	touch $@

.venv/chromium/installed: .venv/.test
	flock Makefile $(BIN)/playwright install-deps chromium-headless-shell
	PLAYWRIGHT_BROWSERS_PATH="$(CURDIR)/$(@D)" $(BIN)/playwright install chromium-headless-shell
	touch $@

# Programs that Debian and Ubuntu have: the one on the PATH, or else its package.
PACKAGES = $@
gcc: PACKAGES := gcc libc6-dev
promtool: PACKAGES := prometheus
qemu-aarch64: PACKAGES := qemu-user
bird: PACKAGES := bird2
ip: PACKAGES := iproute2
systemd-analyze: PACKAGES := systemd
nats-server clickhouse-server mosquitto bird: SERVICE = $@
promtool: SERVICE := prometheus
chromium $(TEST_PROGRAMS) $(FULL_PROGRAMS) $(PEER_PROGRAMS):
	@PATH="$$PATH:/usr/sbin"; command -v $@ >/dev/null || $(from_debian)

$(SPEECH): PACKAGES := pocketsphinx-testdata
$(SPEECH):
	@$(from_debian)

# Programs that only `test-full` needs, and Debian lacks: the one on the PATH, or else conda-forge's.
$(BIN)/grpcurl: PACKAGES := grpcurl
$(BIN)/helm: PACKAGES := kubernetes-helm
$(BIN)/grpcurl $(BIN)/helm: | $(BIN)/pip
	@command -v $(@F) >/dev/null || $(call from_conda_forge,.venv/$(@F))
	ln -sf "$$(command -v $(@F) || echo "$(CURDIR)/.venv/$(@F)/bin/$(@F)")" $@

# OpenAI's client needs a newer Node than Debian's.
$(NODE_CLIENT): PACKAGES := nodejs=22
$(NODE_CLIENT): | $(BIN)/pip
	@$(call from_conda_forge,$(@D))
	PATH="$(CURDIR)/$(@D)/bin:$$PATH" npm install --prefix $(@D)/client --no-package-lock --ignore-scripts \
		--no-audit --no-fund openai@7 zod@4
	touch $@

# LeRobot needs Python 3.12, and PyPI's torch would bring gigabytes of CUDA.
$(LEROBOT): PACKAGES := python=3.12 pip 'pytorch-cpu<2.16' 'torchvision=*=cpu*' 'numpy<2.3'
$(LEROBOT): | $(BIN)/pip
	@$(call from_conda_forge,$(@D))
	$(@D)/bin/python -m pip install "lerobot[smolvla,pi,remote]==0.7.0"
	touch $@

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
fail = { echo "error: $(1)" >&2; exit 1; }

# Debian starts a server that it installs, and that is undone: the tests and `make grid` start their own.
from_debian = { command -v apt-get >/dev/null && echo "installing $(PACKAGES) with $(strip $(SUDO) apt-get)" \
	&& flock Makefile $(SUDO) sh -c "apt-get update && apt-get install --yes --no-install-recommends $(PACKAGES)" \
	$(if $(and $(SERVICE),$(wildcard /run/systemd/system)),&& $(SUDO) systemctl disable --now $(SERVICE)) \
	|| $(call fail,please install what Debian calls $(PACKAGES)); }

from_conda_forge = { command -v micromamba >/dev/null \
	|| $(call fail,please install micromamba to fetch $(PACKAGES)$(if $(filter $(BIN)/%,$@), or put $(@F) on the PATH)); \
	micromamba create --yes --prefix "$(CURDIR)/$(1)" --override-channels --channel conda-forge $(PACKAGES); }
