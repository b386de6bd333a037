# Every target first sets up what it needs in .venv. vLLM 0.35 needs Python 3.11 or later.
PYTHON ?= python3
VLLM ?= 0.35.0
JOBS ?= 2

BIN := .venv/bin
INSTALLED := .venv/installed-$(VLLM)
# loadgroup keeps the tests that share an engine on one worker.
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --dist loadgroup
WRITE_DOCS := PYTHONPATH=tests $(BIN)/python -m engines.releases.write_docs
SANITIZED := $(patsubst %,kernels/test_%.py,attention nvfp4 gguf_experts gguf_types gguf_linear four_bit offload dense indexer sharding topk) \
	$(patsubst %,kernels/hostile/test_%.py,drafts_past_the_end far_offsets far_pools far_weights memcheck \
	padded_replay work_follows_context written_caches)

# Without bytecode, every process would compile torch and vLLM again as it imports them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-slow test-releases test-gpu test-sanitizer docs

demo: $(INSTALLED)
	@PYTHONPATH=tests $(BIN)/python -m demo

test: lint
	$(PYTEST) -m "not gpu and not slow and not releases"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

test-slow: $(INSTALLED)
	$(PYTEST) -m "slow and not gpu"

# ONLY="0.24 or sm86" runs those alone, and keeps the other recorded results.
test-releases: $(INSTALLED)
	$(PYTEST) -m releases -k "$(ONLY)" tests/core tests/engines/releases; status=$$?; $(WRITE_DOCS) && exit $$status

docs: $(INSTALLED)
	$(WRITE_DOCS)

test-gpu: $(INSTALLED)
	@$(BIN)/python -c "import sys, torch; \
	torch.cuda.is_available() or sys.exit('make test-gpu needs an NVIDIA GPU, and torch finds none')"
	$(BIN)/python -m pytest -m "gpu or any_device"

# Without torch's caching, freed memory does not come back, so each file gets its own process.
test-sanitizer: $(INSTALLED)
	for file in $(SANITIZED); do \
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
	--kernel-name 'regex=^(_[a-z]|place_|move_)' $(BIN)/python -m pytest -m any_device tests/$$file || exit; done

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

$(INSTALLED): setup.cfg pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python vllm==$(VLLM) --editable ".[test]"
	rm -f .venv/installed-*
	touch $@
