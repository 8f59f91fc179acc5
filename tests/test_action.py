"""The GitHub action's shell steps, run as a runner runs them, and the pre-commit hook."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from cases import CASES, CONVNET, ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
TOOLS = Path(sys.executable).parent


def run_action(folder, **given):
    """The exit status, the log and the job summary."""
    assert given.keys() <= ACTION["inputs"].keys()
    values = {f"inputs.{name}": str(given.get(name, each.get("default"))) for name, each in ACTION["inputs"].items()}
    values["steps.install.outputs.command"] = ""
    summary, outputs, log = folder / "summary.md", folder / "outputs", ""
    runner = {
        "RUNNER_TEMP": folder,
        "GITHUB_ACTION_PATH": ROOT,
        "GITHUB_STEP_SUMMARY": summary,
        "GITHUB_OUTPUT": outputs,
        "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}",
    }
    for step in ACTION["runs"]["steps"]:
        assert step["shell"] == "bash" and "${{" not in step["run"]
        if "if" in step and values[step["if"].removesuffix(" == 'true'")] != "true":
            continue
        variables = {name: values[text.strip("${} ")] for name, text in step["env"].items()}
        outputs.write_text("")
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        done = subprocess.run(command, cwd=folder, env=os.environ | runner | variables, capture_output=True, text=True)
        log += done.stdout + done.stderr
        if done.returncode:
            break
        values |= dict(f"steps.{step['id']}.outputs.{line}".split("=", 1) for line in outputs.read_text().splitlines())
    return done.returncode, log, summary.read_text() if summary.exists() else ""


def stand_in_python(folder):
    """Makes an environment without the network: its pip notes what it was asked, and its qconvert is this one."""
    path = folder / "python"
    path.write_text(
        f"""#!/bin/sh
        if [ "$2" = venv ]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python"; exit; fi
        echo "$@" > pip-arguments
        ln -s '{TOOLS}/qconvert' "$(dirname "$0")/qconvert"
        """
    )
    path.chmod(0o755)
    return path


def test_the_action_installs_verifies_and_writes_its_reports(tmp_path):
    model = shutil.copy(CONVNET / "scripted.pt", tmp_path / "-a model $(touch ran).pt")
    status, log, summary = run_action(
        tmp_path,
        python=stand_in_python(tmp_path),
        files=f"{model.name}\n",
        input=CONVNET / "inputs.npz",
        expect=CONVNET / "outputs.npz",
        junit="the report.xml",
        options="--backend exact\n--max-steps 2",
    )
    assert status == 0, log
    assert (tmp_path / "pip-arguments").read_text() == f"-m pip install --quiet {ROOT}[plot]\n"
    assert "1 of 1 passed" in summary and "backend exact" in summary and "top-1" in summary
    assert ElementTree.parse(tmp_path / "the report.xml").getroot().get("failures") == "0"
    assert re.fullmatch(r"::stop-commands::(\w{32})\n.*\n::\1::\n", log, re.DOTALL)
    assert not (tmp_path / "ran").exists()


def test_a_failed_check_fails_the_step_and_still_writes_the_summary(tmp_path):
    files = f"{CONVNET / 'state_dict.pt'}\n{CASES / 'torch-2.13/mlp_dynamic/state_dict.pt'}"
    status, log, summary = run_action(tmp_path, install="false", files=files, strict="true", options="--jobs 1")
    assert status == 1, log
    assert "1 of 2 passed" in summary and "saturation" in summary


def test_a_misspelt_strict_does_not_switch_the_gate_off(tmp_path):
    assert run_action(tmp_path, install="false", files=CONVNET / "state_dict.pt", strict="yes")[0] == 2


@pytest.mark.parametrize(("release", "status"), [("1.3", 1), ("2.13", 0)])
def test_the_hook_fails_on_a_stale_file(cli, release, status):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    program, *arguments = shlex.split(hook["entry"])
    file = CASES / f"torch-{release}/convnet/state_dict.pt"
    assert program == "qconvert" and re.search(hook["files"], str(file))
    cli(*arguments, file, status=status)
