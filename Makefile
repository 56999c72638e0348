PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH := .venv-bench
NODE_BIN := tests/node/node_modules/.bin

.PHONY: node lint-js run test soak bench lint format docs

run: $(VENV)/.product
	@exec $(BIN)/midstream serve $(if $(UPSTREAM),--upstream "$$UPSTREAM",--sample) \
		$(if $(PORT),--port "$$PORT") $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m soak $(ARGS)

bench: $(BENCH)/.peers $(BENCH)/litellm/.peers
	$(BENCH)/bin/python -m benchmarks --json $(BENCH)/results.json $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The JavaScript tests skip until this has run. It needs Node 22 or later.
node:
	cd tests/node && npm install --no-audit --no-fund --ignore-scripts

lint-js: node
	$(NODE_BIN)/eslint --config tests/node/eslint.config.js \
		src/midstream/client/browser tests/node tests/browser
	$(NODE_BIN)/tsc --project tests/node

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(VENV)/.dev
	$(BIN)/python scripts/api_reference.py

$(VENV)/.product: pyproject.toml
	@echo "Installing midstream into $(VENV)"
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install --quiet 'pip>=25.1'
	@$(BIN)/python -m pip install --quiet --editable '.[all]'
	@touch $@

$(VENV)/.dev: $(VENV)/.product
	$(BIN)/python -m pip install --quiet --group dev
	touch $@

$(BENCH)/.peers: pyproject.toml benchmarks/requirements.txt
	test -x $(BENCH)/bin/python || $(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/python -m pip install --quiet --editable '.[all]' -r benchmarks/requirements.txt
	touch $@

$(BENCH)/litellm/.peers: benchmarks/requirements-litellm.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@
