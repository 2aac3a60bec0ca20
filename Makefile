PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run test lint install bench faults accuracy servers agents read-ahead

run: $(INSTALLED)  ## Serve the default model on the embedded engine
	$(BIN)/tokenweir serve $(ARGS)

test: $(INSTALLED)  ## ARGS=--cov also reports coverage
	$(BIN)/pytest $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)  ## Measure speed beside smg and a byte relay; ARGS=--help lists the options
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks.speed $(ARGS)

faults: $(INSTALLED)  ## Check every reply of one gateway, then of three, while things fail
	$(BIN)/python -m benchmarks.faults $(ARGS)

accuracy: $(INSTALLED)  ## Replay published output; with URL, ask that server instead. ARGS=--help lists the options
	$(BIN)/python -m $(if $(URL),benchmarks.accuracy $(URL),benchmarks.replay) $(ARGS)

servers: $(INSTALLED)  ## Try the live server at URL through a real gateway
	TOKENWEIR_LIVE_URL=$(URL) $(BIN)/pytest tests/live $(ARGS)

agents: $(INSTALLED)  ## Run the coding agents on the PATH through sessions that outgrow the context
	$(BIN)/python -m benchmarks.agents $(ARGS)

read-ahead: $(INSTALLED)  ## Time a session with and without tokenweir on the live server at URL; ARGS=--help lists the options
	$(BIN)/python -m benchmarks.read_ahead $(URL) $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
