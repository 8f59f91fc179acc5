from importlib.util import find_spec

import torch

RUNNING, COMPILING = ["test_triton_kernels.py", "test_triton_models.py"], ["test_machine_code.py"]

if not find_spec("triton"):
    collect_ignore = RUNNING + COMPILING
else:
    import triton

    # A process has either the interpreter or the compiler. The Makefile runs pytest once with each.
    collect_ignore = COMPILING if triton.knobs.runtime.interpret or torch.cuda.is_available() else RUNNING
