PYTHON ?= python3
BIN := .venv/bin
BUILD_SITE = $(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/site

NATIVE := rlblocks/kernels/native_kernels
CXX_SOURCES := $(shell find $(NATIVE) -name '*.cpp' -o -name '*.h')
EXTENSION := $(NATIVE)/_compiled.abi3.so
WARNINGS := -Wall -Wextra -Werror
BUILD_EXTENSION = $(BIN)/python setup.py --quiet build_ext --inplace
# In a make of its own, which sees what pip has just built.
UPDATE_EXTENSION = $(MAKE) --silent $(EXTENSION)

.PHONY: demo test docs bench test-versions test-lowest test-newest test-trainers test-sanitizers \
	test-cuda

demo: .venv/demo.installed
	@$(UPDATE_EXTENSION)
	$(BIN)/python -m rlblocks.experiments --methods fifo lifelong --seeds 0 1 --out results/demo

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	RLBLOCKS_REQUIRE_EXTENSION=1 CPPFLAGS="$(CPPFLAGS) $(WARNINGS)" $(BUILD_EXTENSION)
	$(BIN)/mypy
	$(BUILD_SITE)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

# The manual as a site. A broken link or an undocumented public name fails it, and so `make test`.
docs: .venv/docs.installed
	$(BUILD_SITE)
	@echo "Open build/site/index.html"

# Every off-policy algorithm and collector of the libraries that we adapt.
test-trainers: .venv/test.installed
	@$(UPDATE_EXTENSION)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --disable-warnings tests/adapters/every_trainer/run_*.py

bench: .venv/demo.installed
	@$(UPDATE_EXTENSION)
	$(BIN)/python -m benchmarks

# The extension under AddressSanitizer and UBSan, with gcc on Linux. It is built in a copy of the
# package, as it loads only after their runtime. Leaks are left to the tests: Python keeps its own.
SANITIZED := build/sanitized
SANITIZED_TESTS ?= tests/behaviour tests/faults tests/test_index_twins.py tests/test_plain_rows.py \
	tests/test_interrupts.py tests/test_threads.py
INCLUDE = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))")
RUNTIME = $(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)

test-sanitizers: .venv/test.installed
	rm -rf $(SANITIZED) && mkdir -p $(SANITIZED)
	cp -R rlblocks tests benchmarks pyproject.toml $(SANITIZED)
	$(CXX) -std=c++17 -O1 -g -ffp-contract=off -shared -fPIC -DPy_LIMITED_API=0x030B0000 \
		-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
		-fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS -I$(INCLUDE) \
		$(NATIVE)/module.cpp -o $(SANITIZED)/$(EXTENSION)
	cd $(SANITIZED) && LD_PRELOAD="$(RUNTIME)" PYTHONMALLOC=malloc PYTHONPATH=$$PWD OMP_NUM_THREADS=1 \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
		$(abspath $(BIN))/python -m pytest --capture=sys --backend native $(SANITIZED_TESTS)

# Torch's CUDA build on a stand-in for the CUDA runtime, on Linux. Its environment takes 5.5 GB.
CUDA_VENV ?= .venv-cuda
ON_STAND_IN = PYTHONPATH=$(CURDIR) OMP_NUM_THREADS=1 $(CUDA_VENV)/bin/python -m tests.cuda_stand_in

test-cuda: $(CUDA_VENV)/installed
	$(CUDA_VENV)/bin/python setup.py --quiet build_ext --inplace
	$(ON_STAND_IN) pytest tests/behaviour --device cuda
	$(ON_STAND_IN) benchmarks.gpu --rounds 1 --turn 0.001 --minutes 120

$(CUDA_VENV)/installed: requirements/cuda.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet --no-compile -r $<
	touch $@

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
test-lowest test-newest: test-%: .venv/demo.installed | $(UV)
	@$(UPDATE_EXTENSION)
	$(UV) venv --quiet --allow-existing $(WITH) $(VERSIONS)/$*
	$(UV) pip install --quiet --upgrade --resolution $(RESOLUTION) --python $(VERSIONS)/$* \
		-r pyproject.toml --extra compress --extra gymnasium -r requirements/versions.txt
	$(UV) pip freeze --python $(VERSIONS)/$* | grep -E '^(torch|numpy|attrs|gymnasium)=='
	PYTHONPATH=$(CURDIR) OMP_NUM_THREADS=1 $(VERSIONS)/$*/bin/python -m pytest $(CORE_TESTS)
	PYTHONPATH=$(CURDIR) $(VERSIONS)/$*/bin/python -m pytest tests/adapters/test_gymnasium.py

# Without a compiler this leaves no extension, and buffers run on torch.
$(EXTENSION): $(CXX_SOURCES) setup.py
	rm -f $@
	$(BUILD_EXTENSION)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv==0.13.15

$(BIN)/python:
	$(PYTHON) -m venv .venv

# compileall uses every core, where pip uses one. As pip does, it passes over the files that some
# packages have for a newer Python.
.venv/test.installed: requirements/docs.txt
.venv/%.installed: requirements/%.txt requirements/demo.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -r $< -e .
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch $@
