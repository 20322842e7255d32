PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DATA ?= $(HALTWISE_DATA)
BENCH = $(BIN)/python tests/benchmarks/run.py "$(or $(DATA),$(error set DATA; see docs/benchmarks.md))"
CHOSEN = $(if $(ONLY),--only $(ONLY))
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: install demo quick test lint format docs bench gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/haltwise demo

quick: install
	$(PYTEST) -m "not slow"

test: lint
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build

docs: install
	$(BIN)/haltwise plugins list --markdown > docs/options.md
	$(BIN)/mkdocs build

bench: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[benchmark]"
	$(BENCH) runs/bench $(CHOSEN)

gpu: test
	$(BENCH) runs/bench-gpu $(CHOSEN) --device cuda

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
