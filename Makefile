PYTHON ?= python3
BIN := .venv/bin
BUILD_SITE = $(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/site

.PHONY: demo test docs bench test-versions test-lowest test-newest test-trainers

demo: .venv/demo.installed
	$(BIN)/python -m rlblocks.experiments --methods fifo lifelong --seeds 0 1 --out results/demo

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BUILD_SITE)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

# The manual as a site. A broken link or an undocumented public name fails it, and so `make test`.
docs: .venv/docs.installed
	$(BUILD_SITE)
	@echo "Open build/site/index.html"

# Every off-policy algorithm and collector of the libraries that we adapt.
test-trainers: .venv/test.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --disable-warnings tests/adapters/every_trainer/run_*.py

bench: .venv/demo.installed
	$(BIN)/python -m benchmarks

# The core, on the lowest versions that pyproject.toml claims and on the newest of everything.
# uv fetches a Python that is not on PATH. On Linux each environment takes 5 GB, for torch.
VERSIONS ?= .venv-versions
UV ?= $(BIN)/uv
CORE_TESTS ?= tests $(addprefix --ignore=tests/,adapters distributed experiments \
	test_benchmarks.py test_docs.py test_plots.py test_structure.py test_tutorials.py)

test-versions: test-lowest test-newest
test-lowest: WITH = --python 3.11
test-lowest: RESOLUTION = lowest-direct
test-newest: WITH = --python 3.15
test-newest: RESOLUTION = highest
test-lowest test-newest: test-%: | $(UV)
	$(UV) venv --quiet --allow-existing $(WITH) $(VERSIONS)/$*
	$(UV) pip install --quiet --upgrade --resolution $(RESOLUTION) --python $(VERSIONS)/$* \
		-r pyproject.toml --extra fast --extra compress --extra gymnasium -r requirements/versions.txt
	$(UV) pip freeze --python $(VERSIONS)/$* | grep -E '^(torch|numpy|attrs|numba|gymnasium)=='
	PYTHONPATH=$(CURDIR) OMP_NUM_THREADS=1 $(VERSIONS)/$*/bin/python -m pytest $(CORE_TESTS)
	PYTHONPATH=$(CURDIR) $(VERSIONS)/$*/bin/python -m pytest tests/adapters/test_gymnasium.py

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv==0.13.15

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/test.installed: requirements/docs.txt
.venv/%.installed: requirements/%.txt requirements/demo.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -r $< -e .
	-@$(BIN)/python -m compileall -qq -j 0 .venv/lib rlblocks  # on every core, where pip uses one
	touch $@
