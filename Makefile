PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BENCH := .venv-bench
RECIPES := .venv-recipes
NODE_BIN := tests/node/node_modules/.bin

# Each environment has an editable install, which is never compiled. BUILD=compiled puts a compiled
# copy ahead of it on the path, and makes that copy anew whenever a source file has changed.
BUILD ?= $(if $(filter bench,$(MAKECMDGOALS)),compiled,interpreted)
$(if $(filter compiled interpreted,$(BUILD)),,$(error BUILD must be compiled or interpreted))
SOURCE := pyproject.toml hatch_build.py $(shell find src -type f ! -name '*.pyc')
build_in = $(if $(filter compiled,$(BUILD)),$1/compiled/.built)
path_in = $(if $(filter compiled,$(BUILD)),PYTHONPATH="$(abspath $1)/compiled")

# The tests start hundreds of Python processes, and each would compile its source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: node lint-js run chat install test floors recipes soak bench lint format docs

run: $(VENV)/.product
	@exec $(BIN)/midstream serve $(if $(UPSTREAM),--upstream "$$UPSTREAM",--sample) \
		$(if $(PORT),--port "$$PORT") $(ARGS)

chat: $(VENV)/.chat
	@exec $(BIN)/uvicorn examples.chat.app:app --host 127.0.0.1 --port "$${PORT:-8080}" $(ARGS)

install: $(VENV)/.dev $(call build_in,$(VENV))

# Many tests wait on a lease or a heartbeat, so more workers than cores finish sooner.
test: install
	$(call path_in,$(VENV)) EXPECTED_BUILD=$(BUILD) $(BIN)/pytest -n 6 --dist worksteal $(ARGS)

# The oldest versions go ahead of the environment's on the path. They cannot replace them there,
# since the SDKs and frameworks that the tests use ask for newer ones.
floors: $(VENV)/floors/.installed
	PYTHONPATH="$(abspath $(<D))" $(BIN)/pytest -n 4 --dist worksteal $(ARGS)

# The frameworks that docs/client.md has recipes for are too heavy for every test run.
recipes: $(RECIPES)/.frameworks
	$(RECIPES)/bin/pytest tests/client/recipes.py $(ARGS)

soak: install
	$(call path_in,$(VENV)) $(BIN)/python -m soak $(ARGS)

bench: $(BENCH)/.peers $(BENCH)/litellm/.peers $(call build_in,$(BENCH))
	$(call path_in,$(BENCH)) $(BENCH)/bin/midstream --version | grep $(BUILD)
	$(call path_in,$(BENCH)) $(BENCH)/bin/python -m benchmarks --json $(BENCH)/$(BUILD).json $(ARGS)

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
		src/midstream/client/browser src/midstream/server/console/static \
		examples/chat tests/node tests/browser tests/chat tests/stock_clients benchmarks/browser.js
	$(NODE_BIN)/tsc --project tests/node

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(VENV)/.dev
	$(BIN)/python scripts/api_reference.py

$(VENV)/.pip $(BENCH)/.pip $(RECIPES)/.pip:
	@echo "Installing midstream into $(@D)"
	@test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	@$(@D)/bin/python -m pip install --quiet 'pip>=25.1'
	@touch $@

# Installing falls back to plain Python without an error, so this looks for the library.
%/compiled/.built: $(SOURCE) | %/.pip
	rm -rf $(@D)
	$*/bin/python -m pip install --quiet --no-deps --target $(@D) .
	@test -f $(@D)/midstream__mypyc.* || { echo "Not compiled: 'pip wheel -v .' says why"; exit 1; }
	touch $@

# An editable install does not compile, and MIDSTREAM_COMPILE=0 saves it from fetching mypy.
$(VENV)/.product: pyproject.toml | $(VENV)/.pip
	@MIDSTREAM_COMPILE=0 $(BIN)/python -m pip install --quiet --editable '.[all]'
	@touch $@

$(VENV)/.chat: $(VENV)/.product
	@$(BIN)/python -m pip install --quiet --group chat
	@touch $@

$(VENV)/.dev: $(VENV)/.product
	$(BIN)/python -m pip install --quiet --group dev
	touch $@

$(VENV)/floors/.installed: scripts/floors.py $(VENV)/.dev
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target $(@D) $$($(BIN)/python $<)
	touch $@

$(RECIPES)/.frameworks: pyproject.toml | $(RECIPES)/.pip
	MIDSTREAM_COMPILE=0 $(RECIPES)/bin/python -m pip install --quiet --editable '.[all]' \
		--group dev --group recipes
	touch $@

$(BENCH)/.peers: pyproject.toml benchmarks/requirements.txt | $(BENCH)/.pip
	MIDSTREAM_COMPILE=0 $(BENCH)/bin/python -m pip install --quiet --editable '.[all]' \
		-r benchmarks/requirements.txt
	touch $@

$(BENCH)/litellm/.peers: benchmarks/requirements-litellm.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@
