"""Converts a trace to a .pte file for ExecuTorch, with as much as possible in the XNNPACK delegate."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from qconvert.errors import BadFile, BadInput, Unsupported, summary
from qconvert.export.executorch.notes import notes_on
from qconvert.export.executorch.runner import PteFile, runtime
from qconvert.export.failures import reraise_own_bug, root_cause
from qconvert.export.target import Request, Written
from qconvert.formats.containers.files import PRODUCER
from qconvert.messages import listed, quietly
from qconvert.model.arrays import Array

OTHER_FORMAT = "Export as ONNX or .pt2, or export a part without it with --module."
FALLBACKS = {
    "everything": None,
    "layers": "XNNPACK rejected the whole model ({}), so only convolutions and linear layers are delegated.",
    "nothing": "XNNPACK rejected the model ({}), so nothing is delegated, and the file is very slow.",
}


class _JustWritten(PteFile):
    def __init__(self, request: Request, scope: str) -> None:
        super().__init__(request.path, request.inputs)
        self.run(request.inputs)  # XNNPACK rejects some operators only when it sees their shapes
        self._request, self._scope = request, scope
        self._with_layers: tuple[PteFile, list[str]] | None = None

    def run_layers(self, inputs: Sequence[Array]) -> tuple[list[Array], dict[str, Array]] | None:
        """The delegate hides its tensors, so this runs a second program in which they are outputs too."""
        try:
            file, names = self._with_layers = self._with_layers or self._lower_with_layers()
            results = file.run(inputs)
        except (BadFile, BadInput, Unsupported):
            return None
        return results[: len(self.outputs)], dict(zip(names, results[len(self.outputs) :], strict=True))

    def _lower_with_layers(self) -> tuple[PteFile, list[str]]:
        from qconvert.export.executorch.delegation import prepared

        with tempfile.TemporaryDirectory() as folder, quietly():
            program, names = prepared(self._request.trace.program, with_layer_outputs=True)
            _save(program, self._scope, path := Path(folder, "model.pte"))
            return PteFile(path, self._request.inputs), names


class _NoKernel(Unsupported):
    """ExecuTorch lacks a kernel, so trying again with less delegation cannot help."""


def write(request: Request) -> Written:
    with quietly():
        from qconvert.export.executorch.delegation import prepared

        program, _ = prepared(request.trace.program)
        failures = []
        for scope, warning in FALLBACKS.items():
            try:
                manager = _save(program, scope, request.path)
                file = _JustWritten(request, scope)
            except _NoKernel:
                raise
            except (BadFile, BadInput, Unsupported) as error:
                failures.append(error.cause)
            else:
                notes = notes_on(manager, program, request.trace.labels)
                return Written(file, warning and warning.format(failures[0]), notes)
    raise Unsupported(failures[-1], OTHER_FORMAT)


def _save(program: ExportedProgram, scope: str, path: Path) -> Any:
    from qconvert.export.executorch.delegation import lowered

    try:
        manager = lowered(program, scope)
    except Exception as error:
        reraise_own_bug(error)
        raise Unsupported(f"ExecuTorch cannot lower it: {summary(root_cause(error))}") from error
    operators = manager.executorch_program.execution_plan[0].operators
    needed = {f"{each.name}.{each.overload}".rstrip(".") for each in operators}
    if missing := sorted(needed - runtime().operator_registry.operator_names):
        names = [name.partition(".")[0] for name in missing]
        is_fixable = all(name.startswith("quantized_decomposed") for name in names)
        raise (Unsupported if is_fixable else _NoKernel)(f"ExecuTorch has no kernel for {listed(names)}", OTHER_FORMAT)
    with path.open("wb") as file:
        manager.write_to_file(file)
        file.write(PRODUCER)  # a .pte has no field for it. The runtime reads only what the header points to.
    return manager
