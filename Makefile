PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: sweep test test-slow test-oldest lint bench gpu-check

sweep: .venv/.installed
	$(BIN)/python run.py -m schedule.lam=0.8,0.9,1.0,1.1,1.2,1.3,1.4,1.5 $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 $(ARGS)

test-slow: .venv/.installed-dev
	$(BIN)/pytest -m slow $(ARGS)

test-oldest: .venv/.installed-dev
	$(BIN)/python -m scripts.oldest $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.installed-dev
	$(BIN)/python -m scripts.bench $(ARGS)

gpu-check: .venv/.installed-dev
	$(BIN)/python -m scripts.gpu_check $(ARGS)

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install $(TORCH)
	$(BIN)/pip install --editable .
	touch $@

# panopticapi is not on PyPI. This copy of it serves tests and benchmarks alone, without its pin of an old NumPy.
.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --editable ".[text,dev]"
	$(BIN)/python -c "import panopticapi" 2>/dev/null || $(BIN)/pip install --no-deps panopticapi-lite==0.2.0
	touch $@
