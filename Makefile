BIN := .venv/bin
# The tests of one file share trained runs as fixtures, so each file goes to a single worker.
PARALLEL := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
# Only `make PYTHON=...` selects an interpreter. Other tools export a variable of that name.
ifneq ($(origin PYTHON),command line)
PYTHON :=
endif
INSTALL := PYTHON="$(PYTHON)" TORCH_BACKEND="$(TORCH_BACKEND)" scripts/install.sh

.PHONY: demo test test-full lint gpu-check install lock

demo: install
	@$(BIN)/tavae train data=clinc150 recipe=demo
	@echo
	@$(BIN)/tavae results

test: install
	$(PARALLEL) -m "not slurm and not server and not slow and not download"

# Tests that cannot run here are skipped, with the reason.
test-full: install
	$(PARALLEL) -rs -m "not slurm"
	$(BIN)/pytest --numprocesses 2 --dist loadfile -rs -m slurm

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With PYTHON=..., that interpreter is used as it is and nothing is installed.
gpu-check: $(if $(PYTHON),,install)
	$(or $(PYTHON),$(BIN)/python) -m benchmarks.gpu_check $(if $(PTB),--ptb $(PTB)) $(ARGS)

install:
	@$(INSTALL)

lock:
	scripts/lock.sh
