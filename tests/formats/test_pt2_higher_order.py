"""Programs with no_grad, autocast, cond and out_dtype that torch 2.6 to 2.8 wrote, against those releases' outputs."""

import json

import numpy as np
import pytest
import torch
from cases import ROOT, members, write_zip

import qconvert
from qconvert.errors import BadFile, Unsupported
from qconvert.scan import examine

pytestmark = pytest.mark.filterwarnings("ignore:::torch")
FOLDERS = [ROOT / f"fixtures/pt2e/torch-{release}" for release in ("2.6", "2.7", "2.8")]
each_release = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
PROGRAM = "serialized_exported_program.json"


def assert_recorded(model, folder, name):
    recorded = np.load(folder / "higher_order.npz")
    outputs = torch.stack([model(x) for x in torch.from_numpy(recorded["inputs"])])
    torch.testing.assert_close(outputs, torch.from_numpy(recorded[name]))


@each_release
def test_blocks_without_gradients_give_torchs_numbers(folder):
    assert_recorded(qconvert.load(folder / "wrappers.pt2"), folder, "wrappers")


@each_release
@pytest.mark.parametrize("name", ["wrappers", "branches"])
def test_torch_loads_a_migrated_program_and_computes_the_same(folder, name, cli, tmp_path):
    cli("migrate", folder / f"{name}.pt2", "-o", new := tmp_path / "new.pt2")
    cli("migrate", new, "--check")
    assert examine(new).status == "fine"
    assert_recorded(torch.export.load(new).module(), folder, name)


def test_a_file_in_todays_layout_with_old_nodes_is_stale(cli, tmp_path):
    cli("migrate", FOLDERS[0] / "branches.pt2", "-o", path := tmp_path / "model.pt2")
    write_zip(path, members(path) | {"archive/models/model.json": members(FOLDERS[0] / "branches.pt2")[PROGRAM]})
    assert "3  higher-order node" in cli("migrate", path, "--check", status=1).out
    assert examine(path).status == "stranded"


def with_first_outputs(change, path):
    entries = members(FOLDERS[0] / "wrappers.pt2")
    program = json.loads(entries[PROGRAM])
    node = program["graph_module"]["graph"]["nodes"][0]
    node["outputs"] = change(*node["outputs"][0]["as_tensors"])
    return write_zip(path, entries | {PROGRAM: json.dumps(program)})


def test_an_unknown_form_of_output_is_refused(cli, tmp_path):
    path = with_first_outputs(lambda tensor: [{"as_tensors": [tensor, {"name": "more"}]}], tmp_path / "model.pt2")
    with pytest.raises(Unsupported, match="wrap_with_set_grad_enabled gives its output in a form"):
        qconvert.read(path)
    cli("migrate", path, "-o", tmp_path / "new.pt2", status=3)
    assert (examine(path).status, examine(path).command) == ("stranded", None)


def test_outputs_that_the_subgraph_does_not_give_are_refused(tmp_path):
    path = with_first_outputs(lambda tensor: [{"as_tensors": [tensor]}, {"as_none": True}], tmp_path / "model.pt2")
    with pytest.raises(BadFile, match="not those of its subgraph"):
        qconvert.read(path)
