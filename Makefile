# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
# Real servers that the tests start, as Debian packages.
SERVERS := prometheus prometheus-alertmanager
# Programs that the tests run, as COMMAND or COMMAND:PACKAGE. Debian's package is installed if one is missing.
SYSTEM := chromium tmux bwrap:bubblewrap ip:iproute2 npm openssl systemd-analyze:systemd
# For the wide tests of deploy/ and grafana/: from conda-forge, through micromamba, and from npm.
CONDA := kustomize kubernetes-server etcd docker-compose
NPM := @grafana/data@11.6 react@18 react-dom@18
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo stack test test-all lint format docs dashboards bench test-gpu bench-gpu servers system

demo: .venv/demo.installed
	$(BIN)/trainvitals demo

stack: .venv/demo.installed servers
	$(BIN)/python -m deploy.stack

test: .venv/dev.installed servers system
	$(BIN)/pytest -n 2 -m "not wide"

test-all: .venv/frameworks.installed .venv/bench.installed servers system .venv/servers/conda.installed .venv/servers/npm.installed
	$(BIN)/pytest -n 2 $(PYTEST_ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev.installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: .venv/demo.installed
	$(BIN)/python docs/generate_reference.py > docs/reference.md

dashboards: .venv/dev.installed
	$(BIN)/python -m grafana.source

bench: .venv/bench.installed .venv/dev.installed system
	$(BIN)/python -m benchmarks.overhead $(BENCH_ARGS)
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.signals
	$(BIN)/python -m benchmarks.daemon
	$(BIN)/python -m benchmarks.fanin
	$(BIN)/python -m benchmarks.archive
	$(BIN)/python -m benchmarks.reading

# The GPU targets use $(PYTHON)'s own CUDA build of torch, which brings Triton.
GPU := .venv/gpu/bin/python
BENCH_GPU := $(GPU) -m benchmarks.overhead --device cuda --only "trainvitals, defaults"

test-gpu: .venv/gpu/installed
	$(GPU) -c "import torch; assert torch.cuda.is_available(), 'no CUDA device'"
	$(GPU) -m pytest tests/gpu -m "not wide"

bench-gpu: .venv/gpu/installed
	$(GPU) -m benchmarks.kernels --device cuda
	$(BENCH_GPU) -- gpt2-124m llama-1b
	$(BENCH_GPU) --compile -- gpt2-124m llama-1b

.venv/gpu/installed: pyproject.toml
	$(PYTHON) -m venv .venv/gpu
	$(PYTHON) -c "import site; print(*site.getsitepackages(), sep='\n')" > $$(echo .venv/gpu/lib/*/site-packages)/outer.pth
	$(GPU) -m pip install --quiet --editable . pytest pytest-timeout
	touch $@

# Unpacked rather than installed, so that no system service is started.
SERVER_STAMPS := $(SERVERS:%=.venv/servers/%.unpacked)
servers: $(SERVER_STAMPS)

$(SERVER_STAMPS): .venv/servers/%.unpacked: | .venv/pyvenv.cfg
	mkdir -p $(@D)
	cd $(@D) && { apt-get download -qq $* || { $(SUDO) apt-get update -qq && apt-get download -qq $*; }; }
	cd $(@D) && dpkg-deb --extract $*_*.deb . && rm $*_*.deb
	touch $@

MISSING = $(strip $(foreach it,$(SYSTEM),$(shell PATH=$$PATH:/usr/sbin; it=$(it); command -v $${it%:*} >/dev/null || echo $${it#*:})))
system:
	$(if $(MISSING),$(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq --no-install-recommends $(MISSING))

.venv/servers/conda.installed: | .venv/pyvenv.cfg
	mkdir -p $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D))/conda --channel conda-forge $(CONDA)
	touch $@

.venv/servers/npm.installed: | .venv/pyvenv.cfg system
	mkdir -p $(@D)/npm
	npm install --silent --ignore-scripts --prefix $(@D)/npm $(NPM)
	touch $@

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"

# torch comes first, so that nothing else chooses its version.
.venv/demo.installed: pyproject.toml probe/trainvitals.pth | .venv/pyvenv.cfg
	$(PIP) --group demo
	$(PIP) --editable ".[cpu]"
	touch $@

.venv/dev.installed .venv/bench.installed: .venv/%.installed: .venv/demo.installed
	$(PIP) --group $*
	touch $@

.venv/frameworks.installed: .venv/dev.installed $(wildcard tests/frameworks/*.txt)
	$(PIP) --requirement tests/frameworks/requirements.txt
	$(PIP) --no-deps --requirement tests/frameworks/without-dependencies.txt
	touch $@
