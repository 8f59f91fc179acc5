name: qconvert verify
description: Check quantized PyTorch models against onnxruntime, step by step, on this runner's kernels.

inputs:
  files:
    description: Model files or folders, one on each line.
    required: true
  input:
    description: The model's arguments, in a .npz, .npy, .pt or .safetensors file.
    default: ""
  expect:
    description: The outputs that the input should give.
    default: ""
  against:
    description: Another model file, a .onnx file or an engine, to compare with.
    default: ""
  strict:
    description: Fail on hazards too.
    default: "false"
  junit:
    description: Where to write JUnit XML.
    default: ""
  plot:
    description: Where to draw each step's error, as .png or .svg.
    default: ""
  options:
    description: More options of qconvert verify, split at white space.
    default: ""
  install:
    description: Install qconvert in an environment of its own. If false, use the one on the PATH.
    default: "true"
  python:
    description: The interpreter to install with, 3.11 or later.
    default: python3
  torch-backend:
    description: Which build of torch to install, as uv names them. auto takes the CPU build unless there is a GPU.
    default: auto

runs:
  using: composite
  # Inputs reach the shell only as variables, so that a file's name is never run.
  steps:
    - name: Install qconvert
      id: install
      if: inputs.install == 'true'
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
        TORCH_BACKEND: ${{ inputs.torch-backend }}
      # On Linux, pip alone would install the CUDA build of torch, which is gigabytes larger.
      run: |
        # The caller's settings are for its own project. Only those that say how to reach a package index stay.
        for name in "${!UV_@}"; do
          case "$name" in
            UV_DEFAULT_INDEX | UV_INDEX_URL | UV_INDEX_*_USERNAME | UV_INDEX_*_PASSWORD | UV_KEYRING_PROVIDER) ;;
            UV_NATIVE_TLS | UV_SYSTEM_CERTS | UV_TLS_* | UV_INSECURE_HOST | UV_HTTP_* | UV_CACHE_DIR) ;;
            *) unset "$name" ;;
          esac
        done
        # Leave the caller's folder, whose .python-version would choose the interpreter behind a shim.
        case "$PYTHON" in [!/]*/*) PYTHON="$PWD/$PYTHON" ;; esac
        cd "$RUNNER_TEMP"
        "$PYTHON" -m venv "$RUNNER_TEMP/qconvert"
        python="$RUNNER_TEMP/qconvert/bin/python"
        "$python" -m pip install --quiet uv
        "$python" -m uv pip install --quiet --no-config --python "$python" --torch-backend "$TORCH_BACKEND" \
          "${GITHUB_ACTION_PATH}[plot]"
        echo "command=$RUNNER_TEMP/qconvert/bin/qconvert" >> "$GITHUB_OUTPUT"

    - name: Verify
      shell: bash
      env:
        QCONVERT: ${{ steps.install.outputs.command }}
        FILES: ${{ inputs.files }}
        INPUT: ${{ inputs.input }}
        EXPECT: ${{ inputs.expect }}
        AGAINST: ${{ inputs.against }}
        STRICT: ${{ inputs.strict }}
        JUNIT: ${{ inputs.junit }}
        PLOT: ${{ inputs.plot }}
        OPTIONS: ${{ inputs.options }}
      run: |
        set -o noglob
        summary="$(mktemp "$RUNNER_TEMP/qconvert-summary.XXXXXX")"
        arguments=(--markdown "$summary" $OPTIONS)
        for option in "--input=$INPUT" "--expect=$EXPECT" "--against=$AGAINST" "--junit=$JUNIT" "--plot=$PLOT"; do
          if [ -n "${option#*=}" ]; then arguments+=("$option"); fi
        done
        case "$STRICT" in
          true) arguments+=(--strict) ;;
          false) ;;
          *) echo "strict is neither true nor false" >&2; exit 2 ;;
        esac
        arguments+=(--)
        while IFS= read -r file; do
          if [ -n "$file" ]; then arguments+=("$file"); fi
        done <<< "$FILES"

        # The log shows names from the files, and the runner would take one for a workflow command.
        token="$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')"
        echo "::stop-commands::$token"
        status=0
        "${QCONVERT:-qconvert}" verify "${arguments[@]}" 2>&1 || status=$?
        echo "::$token::"
        cat "$summary" >> "$GITHUB_STEP_SUMMARY"
        exit "$status"
