PYTHON ?= python3
# One more than two cores, since many tests spend their time waiting.
WORKERS ?= 3
QUICK_WORKERS ?= 2

BIN := .venv/bin
BASE_INSTALLED := .venv/.base-installed
DEV_INSTALLED := .venv/.dev-installed
# Apart, so that the peers' requirements have no say in what the tests run on.
BENCH_BIN := .venv-bench/bin
BENCH_INSTALLED := .venv-bench/.installed
DOCS_BIN := .venv-docs/bin
DOCS_INSTALLED := .venv-docs/.installed
# The newest Python that is tested, with the newest Django.
NEWEST := .venv-3.14
NEWEST_INSTALLED := $(NEWEST)/.installed
# The oldest redis-py that pyproject.toml admits, which Celery 5.5 makes people use.
OLDEST_REDIS := .venv/oldest-redis
IN_PARALLEL := -n $(WORKERS) --dist worksteal

.DEFAULT_GOAL := help
.PHONY: help demo test test-matrix test-quick lint simulate chaos soak bench bench-parts
.PHONY: system-packages mysql compiled docs reference

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-16s %s\n", $$1, $$2 }' Makefile
	@echo
	@echo "PYTHON=$(PYTHON) creates .venv, and WORKERS=$(WORKERS) processes run make test."

demo: $(BASE_INSTALLED) ## Watch three nodes share a job and survive a crash
	$(BIN)/onbeat demo

test: compiled system-packages ## Run the main tests, installing the servers that are missing
	$(BIN)/pytest $(IN_PARALLEL) -m "not matrix"

test-matrix: compiled system-packages mysql $(NEWEST_INSTALLED) $(OLDEST_REDIS) ## Run the other tests, and Python 3.14
	$(BIN)/pytest $(IN_PARALLEL) -m "matrix and not alone"
	$(BIN)/pytest -m alone
	PYTHONPATH=$(CURDIR)/$(OLDEST_REDIS) $(BIN)/pytest $(IN_PARALLEL) -k redis \
		tests/stores/test_contract.py tests/locks/test_contract.py tests/topologies/test_redis_cluster.py
	@$(NEWEST)/bin/python -m compileall -q src tests scripts
	$(NEWEST)/bin/pytest $(IN_PARALLEL) -m "not server and not alone"
	$(NEWEST)/bin/pytest -m "alone and not server"

test-quick: compiled ## Run the fast tests, which need no server
	$(BIN)/pytest -n $(QUICK_WORKERS) -m "not server and not slow and not matrix"

lint: $(DEV_INSTALLED) ## Check style, types and the layering of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(DEV_INSTALLED) ## Write docs/reference/ again from the code
	$(BIN)/python scripts/reference.py

docs: $(DOCS_INSTALLED) ## Build the manual as a site, in build/docs/site
	$(DOCS_BIN)/python scripts/build_site.py build/docs

simulate: compiled ## Check the promises in 10,000 simulated clusters
	$(BIN)/python -m tests.promises.simulation

chaos: compiled system-packages ## Check the promises under real faults, on each server
	$(BIN)/python -m tests.promises.chaos

soak: compiled system-packages ## Check that nothing grows in thirty minutes of load
	$(BIN)/python -m tests.promises.soak

bench: $(BENCH_INSTALLED) system-packages ## Measure onbeat beside its peers; ONLY="drain locks" AGAINST=main
	$(BENCH_BIN)/python -m compileall -q src benchmarks
	$(BENCH_BIN)/python -m benchmarks $(ONLY) $(if $(AGAINST),--against $(AGAINST))

bench-parts: $(DEV_INSTALLED) system-packages ## Measure a backlog, placement, the console, a takeover
	$(BIN)/python -m benchmarks.backlog
	$(BIN)/python -m benchmarks.placement
	$(BIN)/python -m benchmarks.console
	$(BIN)/python -m benchmarks.takeover

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package anew.
compiled: $(DEV_INSTALLED)
	@$(BIN)/python -m compileall -q src tests scripts

system-packages: | $(BIN)/pip
	@$(BIN)/python scripts/system_packages.py

mysql: | $(BIN)/pip
	@$(BIN)/python scripts/system_packages.py mysql

# pip is the last thing that venv installs, so a half-made environment is finished next time.
$(BIN)/pip:
	@command -v $(firstword $(PYTHON)) >/dev/null || { \
		echo "$(PYTHON) was not found. Install Python 3.11 or newer, or name it: make PYTHON=..." >&2; \
		exit 1; }
	@$(PYTHON) scripts/check_python.py
	$(PYTHON) -m venv .venv

$(BASE_INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(DEV_INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	@touch $@ $(BASE_INSTALLED)

$(OLDEST_REDIS): | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-deps --target $@ "redis==5.2.0"

$(BENCH_INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/python -m venv .venv-bench
	$(BENCH_BIN)/python -m pip install --quiet --editable ".[bench]"
	@touch $@

$(DOCS_INSTALLED): docs/requirements.txt | $(BIN)/pip
	$(BIN)/python -m venv .venv-docs
	$(DOCS_BIN)/python -m pip install --quiet --requirement $<
	@touch $@

# A shim of pyenv's may be on PATH and still not run, so it is tried.
$(NEWEST)/bin/pip:
	@if python3.14 -c "import ensurepip" 2>/dev/null; then python3.14 -m venv $(NEWEST); \
	elif command -v micromamba >/dev/null; then micromamba create --yes --quiet \
		--prefix "$(CURDIR)/$(NEWEST)" --override-channels --channel conda-forge python=3.14 pip; \
	elif command -v uv >/dev/null; then uv venv --seed --python 3.14 $(NEWEST); \
	else echo "Python 3.14 was not found. Install python3.14 with its venv module," \
		"or micromamba or uv, which can fetch it." >&2; exit 1; fi

$(NEWEST_INSTALLED): pyproject.toml | $(NEWEST)/bin/pip
	$(NEWEST)/bin/python -m pip install --quiet --editable ".[dev]" "django>=6"
	@touch $@
