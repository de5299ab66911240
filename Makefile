PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench

demo: .venv/demo.installed
	$(BIN)/python -m rlblocks.experiments --buffers fifo reservoir --seeds 0 1 --out results/demo

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

bench: .venv/demo.installed
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: requirements/%.txt requirements/demo.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $< -e .
	touch $@
