PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
DEMO := build/demo

.PHONY: install demo test lint

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/rlserve train ppo --env CartPole-v1 --dir $(DEMO) --force
	$(BIN)/rlserve export $(DEMO)/models/ppo -o $(DEMO)/cartpole.onnx --spec examples/cartpole.spec.toml
	$(BIN)/rlserve inspect $(DEMO)/cartpole.onnx
	$(BIN)/rlserve check $(DEMO)/cartpole.onnx
	$(BIN)/rlserve eval $(DEMO)/cartpole.onnx --episodes 100 --deterministic --video $(DEMO)/cartpole.gif

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
