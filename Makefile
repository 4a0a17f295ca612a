PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed-dev
DEMO := build/demo

C_SOURCES := $(wildcard runtime/rlserve_runtime/engines/native/c/* runtime/rlserve_runtime/compiler/kernels/*.h)
JS := runtime/js
PORT ?= 8000

# The tests start many processes, each of which would compile rlserve again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo page test test-slow test-cuda test-hosts generate lint

install: $(READY)

# Installs the extra that the name ends in. The demo needs no more than [train]; [dev] adds PyTorch, JAX and Ray.
$(VENV)/.installed-%: pyproject.toml setup.py constraints.txt $(C_SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[$*]'
	touch $@

demo: $(VENV)/.installed-train
	$(BIN)/rlserve train ppo --env CartPole-v1 --dir $(DEMO) --force
	$(BIN)/rlserve export $(DEMO)/models/ppo -o $(DEMO)/cartpole.onnx --spec examples/cartpole.spec.toml
	$(BIN)/rlserve inspect $(DEMO)/cartpole.onnx
	$(BIN)/rlserve check $(DEMO)/cartpole.onnx
	$(BIN)/rlserve eval $(DEMO)/cartpole.onnx --episodes 100 --deterministic --video $(DEMO)/cartpole.gif
	$(BIN)/rlserve compile $(DEMO)/cartpole.onnx -o $(DEMO)/c

$(JS)/dist/index.js: $(JS)/package-lock.json $(wildcard $(JS)/src/*.ts)
	cd $(JS) && npm ci --no-audit --no-fund

page: $(JS)/dist/index.js
	node examples/cartpole/serve.mjs $(PORT)

test-hosts: $(READY) $(JS)/dist/index.js
	cd $(JS) && npm run lint && npm test
	$(BIN)/clang-format --dry-run -Werror runtime/cpp/include/rlserve/*.hpp runtime/cpp/*/*.cpp
	$(BIN)/python -m pytest -n 2 --dist loadfile tests/hosts

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m 'not slow'

test-slow: $(READY)
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow

test-cuda: $(READY)
	$(BIN)/python -m pytest -n 2 tests/cuda

# Rewrites the files that are made from the code. Tests fail while one is out of date.
generate: $(READY)
	$(BIN)/python docs/make_rules.py
	$(BIN)/python docs/make_schemas.py
	$(BIN)/python $(JS)/make_rules.py
	$(BIN)/python -m tests.surface

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
