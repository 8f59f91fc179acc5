"""What the table of kinds in docs/formats.md says of `migrate` and `unpack`."""

import pytest
from cases import CASES

import qconvert

pytestmark = pytest.mark.filterwarnings("ignore::qconvert.QconvertWarning")
KINDS = {
    "simulated/reference_scripted.pt": "migrate torchscript",
    "simulated/qat_traced.pt": "migrate torchscript",
    "simulated/package.pt": "torchscript state-dict",
    "fx/torch-2.13/module.pt": "migrate torchscript state-dict",
    "fx/torch-2.13/state_dict.pt": "migrate state-dict",
    "pt2e/torch-2.5/static.pt2": "migrate torchscript",
    "checkpoints/never_converted_module.pt": "migrate torchscript state-dict",
    "torchao_weights/0.18-dynamic.pt": "migrate",
}


@pytest.mark.parametrize(("name", "works"), KINDS.items())
def test_each_command_works_or_refuses_as_documented(cli, tmp_path, name, works):
    source, output, key = CASES.parent / name, tmp_path / "output", "models/both.static" if "package" in name else None
    layers = len(qconvert.read(source, key=key).layers)
    for step in ("migrate", "torchscript", "state-dict", "plain", "float"):
        command = ["migrate"] if step == "migrate" else ["unpack", "--to", step, *(["--key", key] if key else [])]
        succeeds = step in f"{works} plain float".split()
        cli(*command, source, "-o", output, status=0 if succeeds else 3)
        if succeeds and step in ("migrate", "state-dict"):
            assert len(qconvert.read(output).layers) == layers > 0
