# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
# Real servers that the tests start, as Debian packages.
SERVERS := prometheus
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test test-all lint format bench servers

demo: .venv/demo.installed
	$(BIN)/trainvitals demo

test: .venv/dev.installed servers
	$(BIN)/pytest -n 2 -m "not wide"

test-all: .venv/frameworks.installed servers
	$(BIN)/pytest -n 2 $(PYTEST_ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev.installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks.overhead $(BENCH_ARGS)

# Unpacked rather than installed, so that no system service is started.
servers: .venv/servers/unpacked

.venv/servers/unpacked: | .venv/pyvenv.cfg
	mkdir -p $(@D)
	cd $(@D) && { apt-get download -qq $(SERVERS) || { $(SUDO) apt-get update -qq && apt-get download -qq $(SERVERS); }; }
	cd $(@D) && for package in *.deb; do dpkg-deb --extract $$package . && rm $$package; done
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
