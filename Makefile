PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint bench soak server

demo: server
	"$(BIN)/rreplay" demo $(ARGS)

test: lint server
	@sh scripts/ensure-prometheus.sh "$(CURDIR)/.venv"
	"$(BIN)/pytest" -n 3 $(ARGS)

lint: .venv/installed
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

bench: server
	"$(BIN)/python" -m benchmarks $(ARGS)

soak: server
	"$(BIN)/pytest" -q tests/soak/short_runs.py
	"$(BIN)/python" -m tests.soak $(ARGS)

server: .venv/installed
	@sh scripts/ensure-server.sh "$(CURDIR)/.venv"

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11")'
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
