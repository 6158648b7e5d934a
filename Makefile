PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
HUB := $(abspath $(VENV))/hub

.PHONY: demo docs test test-slow

demo: export TF_CPP_MIN_LOG_LEVEL = 3
demo: $(VENV)/.tutorials
	mkdir -p demo
	cd demo && $(BIN)/python ../tutorials/mnist_cnn_ptq.py && $(BIN)/python ../tutorials/export_onnx.py

docs: $(VENV)/.docs
	PATH="$(BIN):$$PATH" mkdocs build
	@echo "Open site/index.html in a browser."

test: $(VENV)/.test $(HUB)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2
	PYTHONPATH=$(HUB) $(BIN)/pytest -n 2 tests/hub

test-slow: $(VENV)/.test $(HUB)
	$(BIN)/pytest -n 2 -m slow
	PYTHONPATH=$(HUB) $(BIN)/pytest -n 2 -m slow tests/hub

# The versions that keras-hub needs, kept aside so that the other tests run on the newest Keras.
$(HUB): Makefile | $(VENV)/.test
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --target $@ keras==3.15.1 'tokenizers<1'

# One stamp file for each optional dependency group.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
