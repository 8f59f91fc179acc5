"""`inspect --graph` prints the graph of a call."""

import json

import pytest
from cases import CASES, CONVNET, ROOT

DIGITS = ROOT / "fixtures/digits/digits.pt"


def test_inspect_prints_the_graph(cli):
    lines = cli("inspect", DIGITS, "--graph", "--shape", "2x1x8x8").out.splitlines()
    assert (lines[0], lines[-1]) == ("graph(%0: float32[2, 1, 8, 8]):", "  return %12")
    assert lines[2] == (
        "  %2: quint8[2, 16, 8, 8]{0.0249098, 0} = "
        "conv(x=%1, layer=<convolution>, scale=0.0249098, zero_point=0, relu=True)  # stem.0"
    )
    assert json.loads(cli("inspect", DIGITS, "--graph", "--shape", "2x1x8x8", "--json").out)["graph"] == lines


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ((CASES / "torch-2.13/embedding_8bit/traced.pt", "--graph"), 2, "Give an example of indices, offsets"),
        ((DIGITS, "--shape", "2x1x8x8"), 2, "go with --graph"),
        ((CASES, "--graph"), 2, "one file"),
        ((CONVNET / "state_dict.pt", "--graph", "--shape", "1x3x8x8"), 3, "--model"),
    ],
)
def test_inspect_says_what_a_graph_needs(cli, words, status, said):
    assert said in cli("inspect", *words, status=status).err
