PYTHON ?= python3
BIN = .venv/bin
PARALLEL = -n auto --dist worksteal
# A process has either Triton's interpreter or its compiler, so the tests that run kernels get their own.
INTERPRETED = TRITON_INTERPRET=1
TRITON_TESTS = tests/backends/gpu/test_triton_kernels.py tests/backends/gpu/test_triton_models.py
export ORT_DISABLE_TELEMETRY = 1
# Most installed modules are never imported, so bytecode is written on first use. Without it, each process that a test
# starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint test test-newest test-lowest test-sanitized test-all gpu fuzz

KERNEL_SOURCES = setup.py $(wildcard qconvert/backends/native/programs/csrc/*)

install: .venv/installed

# Development pins torch 2.13, which still has the old kernels that the tests compare with.
.venv/installed: pyproject.toml $(KERNEL_SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 --editable ".[dev]"
	@# The kernels are optional to pip, so it would not report that they failed to compile.
	$(BIN)/python -c "import qconvert.backends.native.programs._kernels"
	touch $@

demo: install
	$(BIN)/python fixtures/digits/demo.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q $(PARALLEL) $(SELECT)

# The tests that need no old kernels, on a torch that has dropped them or soon will.
.venv-newest/installed: pyproject.toml | install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-newest
	$(BIN)/uv pip install --quiet --python .venv-newest "torch>=2.16" --editable ".[test]"
	touch $@

# CI has time for those that depend most on the release. `make test-newest ON_NEWEST=` runs them all.
ON_NEWEST = runtime/test_whole_models.py runtime/test_operators.py module/test_loaded_module.py \
	module/test_forward_hooks.py module/test_load_arguments.py backends/native/test_native_backend.py::test_every_operator \
	frontends/test_state_dicts.py frontends/test_float_class.py frontends/test_torchao_weights.py \
	frontends/test_repeated_calls.py module/test_saving.py backends/native/test_native_sequences.py engines/test_releases.py \
	export/test_export_fixtures.py::test_an_export_computes_the_recorded_outputs export/test_export_pt2e.py \
	export/test_export_fixtures.py::test_a_recurrent_model_is_right_at_another_length_and_batch \
	formats/test_pt2e.py verify/test_verify_command.py::test_every_step_of_a_correct_model_is_checked_and_passes \
	shapes/test_inputs_of_files.py cli/test_no_input_given.py \
	scan evaluate float_weights backends/gpu runtime/test_gpu.py::test_a_model_on_a_gpu_may_set_flags_of_cudnn \
	runtime/test_gpu.py::test_a_call_on_a_gpu_has_no_tf32_and_restores_the_callers_settings
test-newest: .venv-newest/installed
	.venv-newest/bin/pytest -q $(PARALLEL) -m "not old_kernels" $(addprefix tests/,$(ON_NEWEST))
	$(INTERPRETED) .venv-newest/bin/pytest -q $(PARALLEL) $(TRITON_TESTS)

# The kernels' own tests, on a copy of the package that is built with AddressSanitizer and UBSan. It needs GCC.
SANITIZERS = -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
SANITIZED_TESTS = $(addprefix tests/backends/native/test_native_,weighted.py operators.py programs.py routes.py sequences.py)
test-sanitized: install
	rm -rf build/sanitized
	QCONVERT_CFLAGS="$(SANITIZERS) -O1 -g1 -fno-wrapv -Werror" \
		$(BIN)/python setup.py --quiet build -b build/sanitized --build-lib build/sanitized
	PYTHONPATH=build/sanitized PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		$(BIN)/pytest -q --capture=sys $(SANITIZED_TESTS)

# Linting and the sanitized tests use one core each, so they run side by side.
test-all: install
	$(MAKE) --jobs 2 lint test-sanitized
	$(MAKE) --old-file lint test test-newest SELECT="-m 'not slow'"

# Every test, on the lowest version of each dependency that pyproject.toml allows. Too slow to be part of test-all.
.venv-lowest/installed: pyproject.toml | install
	$(BIN)/uv venv --quiet --clear --seed --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --quiet --python .venv-lowest --resolution lowest-direct --editable ".[test]"
	touch $@

test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest -q $(PARALLEL)
	$(INTERPRETED) .venv-lowest/bin/pytest -q $(PARALLEL) $(TRITON_TESTS)

# On a machine with a GPU, in any environment that has a CUDA build of torch, its Triton, and torchvision.
gpu:
	PYTHONPATH=.:tests/support:tests/backends/gpu:$$PYTHONPATH $(PYTHON) -u benchmarks/gpu.py

fuzz: install
	$(BIN)/python tests/fuzz.py
