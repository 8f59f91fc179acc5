"""The GitHub action's shell steps, run as GitHub runs them, and the pre-commit hooks."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from cases import CASES, CONVNET, ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
HOOK, SCAN_HOOK = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
TOOLS = Path(sys.executable).parent


def run_action(folder, **given):
    """The exit status, the log and the job summary."""
    assert given.keys() <= ACTION["inputs"].keys()
    values = {f"inputs.{name}": str(given.get(name, each.get("default"))) for name, each in ACTION["inputs"].items()}
    values["steps.install.outputs.command"] = ""
    summary, outputs, log = folder / "summary.md", folder / "outputs", ""
    (folder / "runner").mkdir()
    github = {
        "RUNNER_TEMP": folder / "runner",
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
        done = subprocess.run(command, cwd=folder, env=os.environ | github | variables, capture_output=True, text=True)
        log += done.stdout + done.stderr
        if done.returncode:
            break
        values |= dict(f"steps.{step['id']}.outputs.{line}".split("=", 1) for line in outputs.read_text().splitlines())
    return done.returncode, log, summary.read_text() if summary.exists() else ""


def fake_python(folder):
    """An environment without the network: its installers note what they were asked, and its qconvert is this one."""
    path = folder / "python"
    path.write_text(
        f"""#!/bin/sh
        if [ "$2" = venv ]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python"; exit; fi
        echo "$@" >> '{folder}/installer-arguments'
        env | grep ^UV_ | sort > '{folder}/installer-variables'
        pwd > '{folder}/installer-folder'
        ln -sf '{TOOLS}/qconvert' "$(dirname "$0")/qconvert"
        """
    )
    path.chmod(0o755)
    return path


def test_the_action_installs_verifies_and_writes_its_reports(tmp_path):
    model = shutil.copy(CONVNET / "scripted.pt", tmp_path / "-a model $(touch ran).pt")
    status, log, summary = run_action(
        tmp_path,
        python=fake_python(tmp_path),
        files=f"{model.name}\n",
        input=CONVNET / "inputs.npz",
        expect=CONVNET / "outputs.npz",
        junit="the report.xml",
        options="--backend exact\n--max-steps 2",
    )
    assert status == 0, log
    assert (tmp_path / "installer-arguments").read_text().splitlines() == [
        "-m pip install --quiet uv",
        f"-m uv pip install --quiet --no-config --python {tmp_path}/runner/qconvert/bin/python "
        f"--torch-backend auto {ROOT}[plot]",
    ]
    assert "1 of 1 passed" in summary and "backend exact" in summary and "top-1" in summary
    assert ElementTree.parse(tmp_path / "the report.xml").getroot().get("failures") == "0"
    assert re.fullmatch(r"::stop-commands::(\w{32})\n.*\n::\1::\n", log, re.DOTALL)
    assert not (tmp_path / "ran").exists()


def test_the_callers_uv_settings_choose_only_the_mirror(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    for name in "CONSTRAINT OVERRIDE EXCLUDE_NEWER RESOLUTION CONFIG_FILE PYTHON INDEX DEFAULT_INDEX".split():
        monkeypatch.setenv(f"UV_{name}", "theirs")
    status, log, _ = run_action(tmp_path, python=f"./{fake_python(tmp_path).name}", files="", options="--help")
    assert status == 0, log
    assert (tmp_path / "installer-variables").read_text() == "UV_DEFAULT_INDEX=theirs\n"
    assert (tmp_path / "installer-folder").read_text() == f"{tmp_path / 'runner'}\n"


def test_a_failed_check_fails_the_step_and_still_writes_the_summary(tmp_path):
    files = f"{CONVNET / 'state_dict.pt'}\n{CASES / 'torch-2.13/mlp_dynamic/state_dict.pt'}"
    status, log, summary = run_action(tmp_path, install="false", files=files, strict="true", options="--jobs 1")
    assert status == 1, log
    assert "1 of 2 passed" in summary and "saturation" in summary


def test_a_misspelt_strict_does_not_switch_the_gate_off(tmp_path):
    assert run_action(tmp_path, install="false", files=CONVNET / "state_dict.pt", strict="yes")[0] == 2


@pytest.mark.parametrize(("release", "status"), [("1.3", 1), ("2.13", 0)])
def test_the_hook_fails_on_a_stale_file(cli, release, status):
    program, *arguments = shlex.split(HOOK["entry"])
    file = CASES / f"torch-{release}/convnet/state_dict.pt"
    assert program == "qconvert" and re.search(HOOK["files"], str(file))
    cli(*arguments, file, status=status)


def test_the_hook_leaves_mobile_files_alone():
    assert not re.search(HOOK["files"], "model.ptl")


@pytest.mark.parametrize(
    ("hook", "options", "status", "summary"),
    [
        (HOOK, [], 0, "2 of 2 files up to date\n"),
        (SCAN_HOOK, ["--json"], 1, "1 stranded, 0 unreadable, 1 fine; 0 other files with no model\n"),
    ],
    ids=["migrate", "scan"],
)
def test_a_hook_runs_on_the_packages_that_it_installs(hook, options, status, summary):
    option, *installed = hook["additional_dependencies"]
    assert option == "--no-deps" and "torch" not in installed
    missing = [
        module
        for module, owners in packages_distributions().items()
        if module not in sys.stdlib_module_names
        and not {owner.lower().replace("_", "-") for owner in owners} & {"qconvert", *installed}
    ]
    hide = f"import sys; sys.modules.update(dict.fromkeys({missing}))"
    script = f"{hide}; import rich.progress, qconvert.cli; qconvert.cli.main()"
    files = [CONVNET / "scripted.pt", CONVNET / "state_dict.pt"]
    command = [sys.executable, "-c", script, *shlex.split(hook["entry"])[1:], *options, "--jobs", "1", *files]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (status, summary)
