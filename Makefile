PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test soak lint format docs

run: $(VENV)/.product
	@exec $(BIN)/midstream serve $(if $(UPSTREAM),--upstream "$$UPSTREAM",--sample) \
		$(if $(PORT),--port "$$PORT") $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m soak $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(VENV)/.dev
	$(BIN)/python scripts/api_reference.py

$(VENV)/.product: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --editable '.[all]'
	touch $@

$(VENV)/.dev: $(VENV)/.product
	$(BIN)/python -m pip install --quiet --group dev
	touch $@
