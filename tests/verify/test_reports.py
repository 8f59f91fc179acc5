"""Each report says what was found, and keeps a name from a file as text."""

import json
import re
from xml.etree import ElementTree

import pytest
from cases import CONVNET, ROOT
from markdown_it import MarkdownIt

from qconvert import read
from qconvert.engines import ENGINES
from qconvert.errors import printable
from qconvert.formats import artifact
from qconvert.verify.report import Check, Report
from qconvert.verify.reports import shown_checks

NAMES = [
    "[red]x[/] \x1b[2J\n\0",
    "<img src=x> &amp; ]]> \"'",
    "a|b\\|`c`` **d** [e](f)",
    "$\\frac{$ \u202e\ud800 \u5c42",
]
MODEL, INPUT = CONVNET / "scripted.pt", ("--input", CONVNET / "inputs.npz")


@pytest.fixture
def awkward(tmp_path):
    """A state dict whose layers have these names. Each of them saturates, and so fails under --strict."""
    model = read(CONVNET / "state_dict.pt")
    model.root.attributes = {
        f"{name}._packed_params": layer for name, layer in zip(NAMES, model.layers.values(), strict=True)
    }
    artifact.write(model, ENGINES["x86"], tmp_path / "names.safetensors")
    return "verify", tmp_path / "names.safetensors", "--strict"


def test_names_stay_text_in_the_terminal(cli, awkward):
    finished = cli(*awkward, status=1)
    for text in (finished.out, finished.err):
        assert text.replace("\n", "").isprintable() and all(printable(name) in text for name in NAMES)


def test_names_stay_whole_in_json(cli, awkward):
    assert [each["layer"] for each in json.loads(cli(*awkward, "--json", status=1).out)["hazards"]] == NAMES


def test_names_stay_text_in_junit(cli, awkward, tmp_path):
    cli(*awkward, "--junit", tmp_path / "report.xml", status=1)
    failed = ElementTree.parse(tmp_path / "report.xml").findall("testsuite/testcase[failure]")
    assert [case.get("name") for case in failed] == [f"{printable(name)}: saturation hazard" for name in NAMES]


def test_names_stay_text_in_markdown(cli, awkward, tmp_path):
    cli(*awkward, "--markdown", tmp_path / "report.md", status=1)
    html = MarkdownIt().enable("table").render((tmp_path / "report.md").read_text())
    page = ElementTree.fromstring(f"<div>{html}</div>")
    assert not page.findall(".//img") + page.findall(".//a")
    assert {each.text for each in page.iter("strong")} == {"Failed:"}
    for table in page.iter("tbody"):
        assert {row[1].findtext("code").replace(r"\x7c", "|") for row in table} == set(map(printable, NAMES))


def test_names_stay_text_in_a_plot(cli, awkward, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        cli(*awkward, "--plot", tmp_path / "errors.svg", status=1)
    text = "".join(ElementTree.parse(tmp_path / "errors.svg").getroot().itertext())
    assert all(printable(name) in text for name in NAMES)


def test_a_name_cannot_end_a_comment_of_an_svg(cli, tmp_path):
    pytest.importorskip("matplotlib")
    path = tmp_path / "--><script>.pt"
    path.write_bytes(MODEL.read_bytes())
    cli("verify", path, "--plot", tmp_path / "errors.svg")
    assert not ElementTree.parse(tmp_path / "errors.svg").findall(".//{*}script")


def test_reports_count_failures_and_files_that_were_refused(cli, tmp_path):
    pytest.importorskip("matplotlib")
    reports = "--junit", tmp_path / "r.xml", "--markdown", tmp_path / "r.md", "--plot", tmp_path / "r.png"
    strictest = "--max-steps", 0, "--backend", "exact", "--jobs", 1
    found = json.loads(cli("verify", MODEL, tmp_path / "no.pt", *INPUT, *strictest, *reports, "--json", status=3).out)
    suites, steps, failures = ElementTree.parse(tmp_path / "r.xml").getroot(), found[0]["steps"], found[0]["failures"]
    assert [int(suites.get(name)) for name in ("tests", "failures", "errors")] == [len(steps) + 1, len(failures), 1]
    assert suites.attrib.keys() == {"name", "tests", "failures", "errors"} and suites[0].get("skipped") == "0"
    markdown = (tmp_path / "r.md").read_text()
    assert "0 of 2 passed" in markdown and "REFUSED" in markdown and failures[0] in markdown
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


def test_a_table_is_worst_first_and_never_hides_a_step_that_did_not_pass():
    steps = [Check(index, "", "add", "passed", worst_error=index % 2) for index in range(50)]
    steps += [Check(index, "", "add", verdict) for index, verdict in enumerate(["unchecked", "failed"] * 25, 50)]
    shown = shown_checks(Report("", "", "", "", 1, False, steps))
    assert [step.verdict for step in shown] == ["failed"] * 25 + ["unchecked"] * 25 + ["passed"] * 20
    assert {step.worst_error for step in shown[50:]} == {1}


def test_the_documented_json_keys_are_the_real_ones(cli):
    shape = "--shape", "2x3x18x18", "--against", "qnnpack"
    report, seeded = (json.loads(cli("verify", MODEL, *options, "--json").out) for options in (shape, ()))
    keys = {*report, *(f"hazards[].{key}" for key in seeded["hazards"][0])}
    keys |= {f"{name}[].{key}" for name in ("steps", "comparisons") for key in report[name][0]}
    schema = (ROOT / "docs/verify.md").read_text().partition("### JSON")[2].partition("\n## ")[0]
    documented = {
        key
        for line in schema.splitlines()
        if line.startswith("| `")
        for key in re.findall("`(.+?)`", line.split("|")[1])
    }
    assert documented == keys - {"steps", "hazards", "comparisons"}
