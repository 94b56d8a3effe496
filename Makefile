# Every target does its own set-up, and needs only Python 3.11 or later.
#   PYTHON=python3.12               the interpreter from which environments are made
#   CUDA_EXTRA=cuda12|cuda13|none   overrides the choice that the driver's version makes
#   ARGS="--device cuda"            goes to the benchmark of `make bench`

PYTHON ?= python3

ifndef CUDA_EXTRA
# CUDA 13 needs driver 580, and CUDA 12 driver 525.
CUDA_EXTRA := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | \
	awk -F. '/^[0-9]+\./ { driver = $$1 } END { \
		print (driver >= 580 ? "cuda13" : driver >= 525 ? "cuda12" : driver ? "old" : "none") }')
endif
ifeq ($(CUDA_EXTRA),old)
$(warning CUDA 12 needs NVIDIA driver 525 or later; update the driver to train on the GPU)
else ifeq ($(filter cuda12 cuda13 none,$(CUDA_EXTRA)),)
$(error CUDA_EXTRA is "$(CUDA_EXTRA)"; use cuda12, cuda13 or none)
endif
EXTRA := $(filter cuda12 cuda13,$(CUDA_EXTRA))

# An environment is made anew when the folder moves, since it holds absolute paths, and when the
# extra changes, since the two CuPy wheels would overwrite each other.
PLACE := $(shell pwd -P | cksum | tr ' ' -)
CREATED := .venv/created-$(PLACE)-$(or $(EXTRA),cpu)
NVIDIA_CREATED := .venv-nvidia/created-$(PLACE)
OLDEST_CREATED := .venv-oldest/created-$(PLACE)
PEER_CREATED := .venv-peer/created-$(PLACE)

COMMA := ,
INSTALL = $(@D)/bin/python -m pip install --disable-pip-version-check --quiet
# Idle OpenMP threads would otherwise spin on the cores that other tests need.
pytest = OMP_WAIT_POLICY=passive $(1)/bin/python -m pytest -n logical --maxprocesses 8

# The gRPC service, and all that reads or writes Caffe's messages.
PROTOBUF_TESTS := tests/formats tests/pycaffe/test_io.py tests/pycaffe/test_net_spec.py \
	tests/service/rpc/test_server.py tests/service/auth/test_guard.py \
	tests/service/files/test_large_files.py tests/released

.PHONY: run test test-all test-gpu test-deploy card-kit lint generated bench clean
.NOTPARALLEL:

run: .venv/has-project
	@.venv/bin/grouphead run configs/digits/job.yaml

test: .venv/has-test
	$(call pytest,.venv) -m "not slow and not nvidia and not gpu"

test-all: test .venv-nvidia/has-test .venv-oldest/has-test
	$(call pytest,.venv) -m "slow and not nvidia and not gpu"
	$(call pytest,.venv-nvidia) -m "nvidia and not gpu"
	$(call pytest,.venv-oldest) -m "not slow and not nvidia and not gpu" $(PROTOBUF_TESTS)

test-gpu: .venv/has-test
	.venv/bin/python -m pytest -m gpu --require-gpu

# Builds the image and runs it, as root: see docs/deploy-testing.md.
test-deploy: .venv/has-test .venv-peer/has-torch
	.venv/bin/python -m pytest -m deploy tests/deploy

# For a GPU machine with no network: see docs/gpu-testing.md.
card-kit: $(CREATED)
	.venv/bin/python -m cardcheck.build

lint: .venv/has-lint .venv-oldest/has-test
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/buf lint proto
	.venv/bin/python proto/generate_stubs.py --check

generated: .venv/has-lint .venv-oldest/has-test
	.venv/bin/python proto/generate_stubs.py
	.venv/bin/python docs/generate_reference.py
	.venv/bin/grouphead schema > configs/job.schema.json

bench: .venv/has-project .venv-peer/has-torch
	.venv/bin/python -m benchmarks.steps --peer "$(CURDIR)/.venv-peer/bin/python" $(ARGS)

# Leaves runs/, which holds trained models.
clean:
	rm -rf .venv .venv-nvidia .venv-oldest .venv-peer dist .hypothesis .*_cache
	find proto service tests worker -name __pycache__ -prune -exec rm -r {} +

$(CREATED) $(NVIDIA_CREATED) $(OLDEST_CREATED) $(PEER_CREATED):
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo 'Grouphead needs Python 3.11 or later, and "$(PYTHON)" is older or missing.' \
			'Name another, as in: make PYTHON=python3.12' >&2; exit 1; }
	@"$(PYTHON)" -c 'import ensurepip, venv' 2>/dev/null || { \
		echo '"$(PYTHON)" lacks its venv module.' \
			'On Debian or Ubuntu: sudo apt-get install python3-venv' >&2; exit 1; }
	"$(PYTHON)" -m venv --clear $(@D)
	@touch $@

.venv/has-project: pyproject.toml $(CREATED)
	$(INSTALL) --editable ".$(if $(EXTRA),[$(EXTRA)])"
	@touch $@

.venv/has-test .venv/has-lint: .venv/has-%: pyproject.toml $(CREATED)
	$(INSTALL) --editable ".[$(addsuffix $(COMMA),$(EXTRA))$*]"
	@touch $@ .venv/has-project

# An environment apart, so that the tests' pins never replace the libraries that a real GPU uses.
.venv-nvidia/has-test: pyproject.toml .ci/nvidia-constraints.txt $(NVIDIA_CREATED)
	$(INSTALL) --constraint .ci/nvidia-constraints.txt --editable ".[nvimgcodec13,test]"
	@touch $@

# The oldest gRPC and protobuf that are allowed, which also make the stubs.
.venv-oldest/has-test: pyproject.toml .ci/oldest-requirements.txt $(OLDEST_CREATED)
	$(INSTALL) --editable . --requirement .ci/oldest-requirements.txt
	@touch $@

# Apart too, since cuDNN Frontend imports PyTorch wherever it finds it.
.venv-peer/has-torch: $(PEER_CREATED)
	$(INSTALL) numpy pillow torch==2.13.0
	@touch $@
