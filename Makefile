PYTHON ?= python3
MODEL_ID ?= ibm-granite/granite-4.0-350m
SHAPE ?= granite-4.0-h-tiny
WHEELS ?= .wheels
BIN := .venv/bin

.PHONY: install serve bytecode test test-all test-harnesses test-packers test-fleet soak wheels bench-gpu rehearse-gpu sanitize lint proto lock

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --editable '.[dev]'
	$(BIN)/pip install --no-deps text-generation==0.7.0  # it asks for an older huggingface_hub than it needs
	touch $@

serve: install
	exec $(BIN)/plait serve --model-id $(MODEL_ID) $(ARGS)

# The tests start many processes. Under PYTHONDONTWRITEBYTECODE, each would compile the source anew.
bytecode: .venv/installed-dev
	$(BIN)/python -m compileall -q $(dir $(wildcard */plait*/__init__.py))

test: bytecode
	$(BIN)/pytest -n 2 -m 'not slow' $(ARGS)

test-all: bytecode
	$(BIN)/pytest -n 2 $(ARGS)

soak: .venv/installed-dev
	SOAK_SECONDS=600 SOAK_KILLS=5 $(BIN)/pytest -s integration-tests/test_soak.py $(ARGS)

wheels:
	$(PYTHON) -P benchmarks/plait_lab/wheels.py $(WHEELS) gather $(ARGS)

# With a folder of wheels, the benchmark needs no network, and takes torch and Triton from $(PYTHON).
ifeq ($(wildcard $(WHEELS)),)
BENCH_PYTHON := $(BIN)/python
bench-gpu: install
else
BENCH_PYTHON := $(PYTHON) -P benchmarks/plait_lab/wheels.py $(WHEELS) run --
endif

bench-gpu:
	exec $(BENCH_PYTHON) -m plait_lab bench benchmarks/shapes/$(SHAPE) $(ARGS)

# Every stage, in Triton's interpreter, in a network namespace that has only the loopback interface.
REHEARSAL := --device cpu --kernels triton --batch 2 --prompt 20 --context 4 --answer 4 --rounds 1
REHEARSAL += --prefill 20 --start-timeout 900 --minutes 30 --tune-minutes 1
rehearse-gpu:
	@test -d '$(WHEELS)' || { echo 'error: there is no folder $(WHEELS); run `make wheels` first' >&2; exit 1; }
	TRITON_INTERPRET=1 unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - \
		$(BENCH_PYTHON) -m plait_lab bench benchmarks/shapes/rehearsal $(REHEARSAL) $(ARGS)

# With torch's allocator, a read past a tensor's end would land in another's memory and go unseen.
sanitize: .venv/installed-dev
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
		$(BIN)/pytest tests/kernels -m 'not slow' -k 'triton and not graphs and not compiles' $(ARGS)

# lm-eval and guidellm pin packages of their own.
.harness-venv/installed:
	$(PYTHON) -m venv .harness-venv
	.harness-venv/bin/pip install torch==2.13.0
	.harness-venv/bin/pip install 'lm-eval[api,hf]' guidellm
	touch $@

# So do the agent clients. The Vercel AI SDK needs Node.js.
.agents-venv/installed:
	$(PYTHON) -m venv .agents-venv
	.agents-venv/bin/pip install anthropic litellm openai-agents 'pydantic-ai-slim[openai]'
	npm install --prefix .agents-venv ai @ai-sdk/openai zod
	touch $@

test-harnesses: .venv/installed-dev .harness-venv/installed .agents-venv/installed
	HARNESS_BIN=$(CURDIR)/.harness-venv/bin AGENTS_VENV=$(CURDIR)/.agents-venv \
		$(BIN)/pytest integration-tests/test_harnesses.py integration-tests/test_agents.py $(ARGS)

# GPTQModel asks for a newer torch than Plait's, so it comes without its requirements.
.packers-venv/installed: pyproject.toml
	$(PYTHON) -m venv .packers-venv
	.packers-venv/bin/pip install torch==2.13.0
	.packers-venv/bin/pip install --editable '.[dev]' autoawq nvidia-modelopt \
		defuser device-smi logbar pillow pypcre threadpoolctl tokenicer torchao
	.packers-venv/bin/pip install --no-deps --no-build-isolation gptqmodel==7.7.0
	touch $@

test-packers: .packers-venv/installed
	.packers-venv/bin/pytest tests/models/test_4_bit_libraries.py $(ARGS)

# The routers that stand in front of replicas, and Kubernetes' schemas.
.fleet-venv/installed:
	$(PYTHON) -m venv .fleet-venv
	.fleet-venv/bin/pip install sglang-router vllm-router kubernetes-validate
	touch $@

test-fleet: .venv/installed-dev .fleet-venv/installed
	FLEET_BIN=$(CURDIR)/.fleet-venv/bin $(BIN)/pytest -s integration-tests/test_replicas.py tests/test_deploy.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The image's packages. Versions stay as they are unless ARGS has --upgrade.
COMPILE := .lock-venv/bin/uv pip compile --quiet --python-version 3.11 --custom-compile-command 'make lock'
COMPILE += --excludes deploy/lock/with-torch.in
lock:
	$(PYTHON) -m venv .lock-venv
	.lock-venv/bin/pip install uv
	$(COMPILE) pyproject.toml deploy/lock/requirements.in --universal --generate-hashes \
		--output-file deploy/lock/requirements.txt $(ARGS)
	$(COMPILE) deploy/lock/cuda.in --python-platform x86_64-manylinux_2_36 --constraints deploy/lock/requirements.txt \
		--output-file deploy/lock/cuda.txt $(ARGS)

# The generator's version becomes the runtime's minimum, so an old one lives in an environment of its own.
proto:
	$(PYTHON) -m venv .proto-venv
	.proto-venv/bin/pip install grpcio-tools==1.71.0
	.proto-venv/bin/python -m grpc_tools.protoc -Iproto --python_out=proto --pyi_out=proto --grpc_python_out=proto \
		proto/plait_proto/shard.proto
