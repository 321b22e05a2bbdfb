# Every target sets up what it needs, in .venv. Only Python 3.11+ and make are assumed.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
READY := .venv/ready
# The tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all browser lint docs bench

demo: $(READY) build/docstrings.jsonl
	$(BIN)/mpiexec -n 3 $(BIN)/topicmill train build/docstrings.jsonl -o build/demo --overwrite --topics 30
	$(BIN)/topicmill topics build/demo
	$(BIN)/topicmill report build/demo

test: lint browser
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m 'not slow'

test-all: test
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m slow

# The page tests need Chrome or Chromium. This finds one, or installs one.
browser: $(READY)
	$(BIN)/python -m tests.analysis.chromium

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p topicmill
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python -c 'from topicmill.cli.options import format_settings_reference as f; print(f(), end="")' > docs/settings.md
	$(BIN)/python -m topicmill._generate_constructors

# make bench DATA=directory [ARGS='sweeps --cells ng:100']; see docs/performance/lda.md.
bench: $(READY) build/peers/ready build/em-peers/ready
	$(BIN)/python -m benchmarks --data $(DATA) --tomotopy build/peers/bin/python \
		--em-peers build/em-peers/bin/python $(ARGS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[mpich,dev]'
	touch $@

build/docstrings.jsonl: cli/demo.py | $(READY)
	mkdir -p build
	$(BIN)/python -m topicmill.cli.demo $@

build/peers/ready:
	$(PYTHON) -m venv build/peers
	build/peers/bin/python -m pip install --quiet 'tomotopy==0.14.*'
	touch $@

# BigARTM's last release needs old libraries, and fastText a C++ compiler.
build/em-peers/ready:
	$(PYTHON) -m venv build/em-peers
	build/em-peers/bin/python -m pip install --quiet bigartm10 six packaging tqdm 'protobuf<3.21' \
		'numpy<2' 'pandas<2.2' fasttext gensim nltk pyldavis scikit-learn tomotopy vowpalwabbit
	touch $@
