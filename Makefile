# Each TensorFlow version gets an environment of its own under .venv/.
PYTHON ?= python3
NEWEST = 2.22
TF ?= $(NEWEST)
KERAS ?= $(if $(filter 2.15,$(TF)),2,3)
PYTEST ?=
NEEDS = .horovod

VENV = .venv/tf$(TF)
# What an environment holds beside TensorFlow. 2.19 has the oldest Keras 3 that we accept.
TF_KERAS = $(if $(filter-out 2.15,$*),"tf-keras==$*.*")
WITH_2.19 = "keras==3.8.*"
WITH_2.20 = jax
WITH_$(NEWEST) = jax keras-hub ai-edge-litert onnxruntime "tf2onnx>=1.17" dm-tree mock \
    nvidia-cuda-nvrtc-cu12 nvidia-cuda-nvdisasm
# It pins an absl-py that is older than TensorFlow's. Its other needs are on the line above.
ALONE_$(NEWEST) = "tensorflow-model-optimization==0.8.*"
LEGACY = $(and $(filter 2,$(KERAS)),$(filter-out 2.15,$(TF)))
SELECT ?= $(if $(filter $(NEWEST),$(TF)),$(if $(LEGACY),not once),not newest)
RUN = PATH="$(CURDIR)/$(VENV)/bin:$$PATH" TF_USE_LEGACY_KERAS=$(if $(LEGACY),1,0) $(VENV)/bin/python
CUDA = $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),[and-cuda])

# Most installed modules are never imported, so Python compiles the rest as it meets them.
PIP = $(@D)/bin/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-slow test-quick test-one test-oldest test-all lint bench soak soak-workers sweep hardware nccl
.SECONDARY:

help:
	@echo "make demo         train on digits with and without sync (ARGS='--images DIR')"
	@echo "make test         the tests on TensorFlow 2.22 with Keras 3, and some with tf-keras"
	@echo "make test-slow    what 'make test' leaves out: the longest tests, and the rest on tf-keras"
	@echo "make test-quick   the layers and ops, for the edit loop; needs no Horovod"
	@echo "make test-one     one set-up, such as TF=2.19 KERAS=3 PYTEST='-k mask'"
	@echo "make test-oldest  TensorFlow 2.15: the layers and convert, in one process"
	@echo "make test-gpu     the oracle's cases and the property test, on this machine's first GPU"
	@echo "make test-huge    tensors of more than 2^31 elements; needs 20 GB of memory"
	@echo "make test-tpu     the simulated TPU on TensorFlow 2.20, the newest that a TPU can have"
	@echo "make test-all     TensorFlow 2.15, 2.19, 2.22 with both Keras generations, and test-tpu"
	@echo "make lint         ruff, mypy and clang-format"
	@echo "make bench        the CPU benchmarks, to docs/benchmarks/ (ARGS='layer models'; on a GPU, ARGS=gpu)"
	@echo "make hardware     'python -m tf_syncnorm check' with every case, on this machine's devices"
	@echo "make soak         10,000 steps on 4 replicas that all-reduce as GPUs do"
	@echo "make soak-workers 2,000 steps of 50 layers on 2 workers, with a timeout set, on both routes"
	@echo "make sweep        60 random models on Horovod ranks and on workers, on both routes"
	@echo "make nccl         build Horovod with NCCL (needs nvcc, but no GPU) and train with it on CPUs"

demo: $(VENV)/.demo
	$(RUN) examples/demo.py $(ARGS)

# tf-keras is nearly the Keras 2 of TensorFlow 2.15, on which `test-oldest` runs the layers and
# `convert`. So `test` gives it only the files where the two differ, or that 2.15 cannot run.
ON_TF_KERAS = backends/horovod/test_recipe.py compat project/test_released.py \
    layers/test_tfmot.py layers/test_saving.py layers/test_export.py model_tools/test_strip.py
test:
	$(MAKE) test-one KERAS=3 SELECT="not slow"
	$(MAKE) test-one KERAS=2 PYTEST="$(ON_TF_KERAS:%=tests/%) $(PYTEST)"

test-slow:
	$(MAKE) test-one KERAS=3 SELECT=slow
	$(MAKE) test-one KERAS=2 PYTEST="$(ON_TF_KERAS:%=--ignore=tests/%) $(PYTEST)"

# The third process uses the time in which tests wait for a timeout.
test-one: $(VENV)/$(NEEDS)
	$(RUN) -m pytest -q -n 3 --dist loadfile --no-loadscope-reorder \
	    -m "not huge$(if $(SELECT), and $(SELECT))" $(PYTEST)

QUICK = layers/test_batch_norm.py core/test_kernels.py layers/test_oracle_cases.py \
    layers/test_lists.py layers/test_parallel.py layers/test_group_norm.py test_ops.py \
    layers/test_inputs.py compat project/test_promises.py
test-quick:
	$(MAKE) test-one NEEDS=.test SELECT="not processes$(if $(SELECT), and $(SELECT))" \
	    PYTEST="-n 2 $(QUICK:%=tests/%) $(PYTEST)"

# It needs no second build of Horovod. Of the model tools it takes the one that differs most between
# the generations of Keras. `test-slow` runs the others on tf-keras.
test-oldest:
	$(MAKE) test-one TF=2.15 NEEDS=.test PYTEST="-k 'convert or not model_tools' $(PYTEST)" \
	    SELECT="not newest and not processes and not slow and (private or not once)"

# TEST_ON_GPU is the memory, in MB, that the tests may take. With 24000, PYTEST='-m huge' fits.
.PHONY: test-gpu test-huge
GPU_MB ?= 2048
test-gpu: $(VENV)/.test
	TEST_ON_GPU=$(GPU_MB) XLA_FLAGS="$$XLA_FLAGS" $(RUN) -m pytest -q tests/core/test_kernels.py tests/layers/test_oracle_cases.py tests/core/native/test_layout.py $(PYTEST)

test-huge: $(VENV)/.test
	$(RUN) -m pytest -q -m huge tests/core/test_kernels.py

# tensorflow-tpu ends at 2.20. The simulator takes the plain build, which looks for no TPU.
.PHONY: test-tpu
test-tpu:
	$(MAKE) test-one TF=2.20 NEEDS=.test KERAS=3 SELECT= PYTEST="-n 0 tests/backends/test_tpu.py $(PYTEST)"
	$(MAKE) test-one TF=2.20 NEEDS=.test KERAS=2 SELECT="not once" PYTEST="-n 0 tests/backends/test_tpu.py $(PYTEST)"

test-all: test test-slow test-tpu
	$(MAKE) test-one TF=2.19
	$(MAKE) test-one TF=2.15

lint: .venv/lint/.ready
	.venv/lint/bin/ruff check .
	.venv/lint/bin/ruff format --check .
	.venv/lint/bin/mypy
	.venv/lint/bin/clang-format --dry-run --Werror tf_syncnorm/core/native/src/* tests/support/*.cc \
	    tools/*/*.cc tools/*/*.h

# Only the part `chains` needs PyTorch, which takes some GB.
TORCH = $(if $(ARGS),$(if $(filter chains,$(ARGS)),.venv/torch/.ready),.venv/torch/.ready)
bench: $(VENV)/$(if $(filter gpu,$(ARGS)),.test,.horovod) $(TORCH)
	TORCH_PYTHON="$(CURDIR)/.venv/torch/bin/python" $(RUN) -m tools.bench $(ARGS)

hardware: $(VENV)/.demo
	$(RUN) -m tf_syncnorm check --only '' $(ARGS)

soak: $(VENV)/.demo
	$(RUN) -m tools.soak $(ARGS)

soak-workers: $(VENV)/.test
	$(RUN) -m tools.soak_workers $(ARGS)
	TF_SYNCNORM_DIRECT=0 $(RUN) -m tools.soak_workers $(ARGS)

sweep: $(VENV)/.horovod
	RANDOM_MODELS=60 $(RUN) -m pytest -q tests/backends/test_messages.py tests/backends/direct/test_direct.py -k between_processes

# An environment that borrows all else, so that the usual one keeps its Horovod.
nccl: export HOROVOD_GPU_OPERATIONS = NCCL
nccl: export HOROVOD_BUILD_CUDA_CC_LIST ?= 90
nccl: $(VENV)/.test
	$(VENV)/bin/python -m venv --without-pip $(VENV)-nccl
	echo $(CURDIR)/$(VENV)/lib/*/site-packages > $$(echo $(VENV)-nccl/lib/*/site-packages)/borrowed.pth
	$(VENV)-nccl/bin/python -m pip install --quiet nvidia-nccl-cu12
	$(VENV)-nccl/bin/python tools/install_horovod.py --replace
	$(VENV)-nccl/bin/python -c "import horovod.tensorflow as hvd; assert hvd.nccl_built()"
	$(VENV)-nccl/bin/python -m pytest -q tests/backends/horovod/test_recipe.py

.venv/tf%/.tensorflow:
	$(PYTHON) -m venv $(@D)
	$(PIP) "tensorflow$(CUDA)==$*.*"
	touch $@

.venv/tf%/.demo: .venv/tf%/.tensorflow setup.py
	$(PIP) "tensorflow==$*.*" -e ".[demo]"
	touch $@

.venv/tf%/.test: .venv/tf%/.tensorflow setup.py
	$(PIP) "tensorflow==$*.*" -e ".[test]" $(TF_KERAS) $(WITH_$*)
	$(if $(ALONE_$*),$(PIP) --no-deps $(ALONE_$*))
	touch $@

.venv/tf%/.horovod: .venv/tf%/.test $(wildcard tf_syncnorm/_commands/install_horovod.py tf_syncnorm/_commands/horovod_patches/*.*)
	@for tool in cmake c++ mpicxx mpirun; do command -v $$tool >/dev/null || missing=1; done; \
	if [ -n "$$missing" ]; then \
	    echo "The Horovod tests need CMake, a C++ compiler and Open MPI."; \
	    [ "$$(id -u)" = 0 ] || sudo=sudo; set -x; \
	    $$sudo apt-get update -qq && \
	    $$sudo apt-get install -y -qq cmake g++ libopenmpi-dev openmpi-bin; \
	fi
	$(@D)/bin/python tools/install_horovod.py --replace --cpu
	touch $@

.venv/torch/.ready:
	$(PYTHON) -m venv $(@D)
	$(PIP) torch numpy
	touch $@

.venv/lint/.ready: Makefile
	$(PYTHON) -m venv $(@D)
	$(PIP) "ruff==0.17.*" "mypy==2.5.*" "clang-format==23.1.*"
	touch $@
