"""The docs, tried as a new user would."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
from cases import ROOT

from qconvert.cli import qconvert

README, DIGITS = ROOT / "README.md", ROOT / "fixtures/digits"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert found
    return found


def without_figures(text):
    """The last digits of an error may depend on the CPU, and so may the order of steps."""
    return sorted(re.sub(r"[\d.]+", "0", line).split() for line in text.strip().splitlines())


@pytest.fixture
def in_digits(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DIGITS, tmp_path / "digits"))


@pytest.mark.parametrize("page", [README, ROOT / "docs/guide.md", ROOT / "docs/inputs.md"], ids=lambda page: page.name)
def test_the_commands_print_what_the_page_shows(page, in_digits, cli):
    for example in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]:
        command, _, shown = example.partition("\n")
        program, *arguments = words = shlex.split(command)
        printed = cli(*arguments).out if program == "qconvert" else subprocess.check_output(words, text=True)
        assert without_figures(printed) == without_figures(shown)


def test_the_readme_table_has_commands_that_exist():
    commands = re.findall(r"\| `qconvert (\w+) (.*)` \|", README.read_text())
    assert len(commands) > 5
    for name, arguments in commands:
        qconvert.commands[name].make_context(name, shlex.split(arguments))


@pytest.mark.parametrize(
    "page", [README, ROOT / "docs/python.md", ROOT / "docs/serving.md"], ids=lambda page: page.name
)
def test_the_python_examples_run(page, in_digits, capsys):
    for code in blocks(page, "python"):
        exec(code, {})
        assert capsys.readouterr().out


def test_the_demo_shows_the_accuracy():
    printed = subprocess.run([sys.executable, DIGITS / "demo.py"], check=True, capture_output=True, text=True).stdout
    assert float(re.search(r"([\d.]+)%  qconvert", printed)[1]) > 97


def test_the_page_of_operators_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs/make_operators.py"))
    assert script["PAGE"].read_text() == script["page"]()


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    targets = {page: re.findall(r"\]\((?!http)([^)#]+)", page.read_text()) for page in PAGES}
    assert [link for page, links in targets.items() for link in links if not (page.parent / link).exists()] == []
    assert {ROOT / link for link in targets[README]} >= set(PAGES[1:])


@pytest.mark.parametrize("name", qconvert.commands)
def test_each_help_has_an_example_whose_options_exist(name, cli):
    examples = re.findall(rf"^ +qconvert {name} (.*)", cli(name, "--help").out, re.MULTILINE)
    assert examples
    for example in examples:
        qconvert.commands[name].make_context(name, shlex.split(example))


def test_version_and_completion(cli):
    assert re.fullmatch(r"qconvert, version \d+\.\d+\.\d+\n", cli("--version").out)
    asked = {"_QCONVERT_COMPLETE": "bash_complete", "COMP_WORDS": "qconvert pack --engine q", "COMP_CWORD": "3"}
    offered = subprocess.check_output([sys.executable, "-m", "qconvert"], env=os.environ | asked, text=True)
    assert offered.split() == ["plain,qnnpack"]
