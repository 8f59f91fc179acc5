"""What a new user reads in --help."""

import re

import pytest

from qconvert.cli import qconvert


def test_the_commands_are_listed_in_the_order_of_use_with_whole_summaries(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = cli("--help").out.partition("Commands:\n")[2].splitlines()
    summaries = dict(line.split(maxsplit=1) for line in lines)
    assert list(summaries)[:3] == ["scan", "inspect", "pack"] and max(map(len, lines)) <= 80
    assert summaries == {name: command.help.splitlines()[0] for name, command in qconvert.commands.items()}


@pytest.mark.parametrize("name", qconvert.commands)
def test_a_step_is_only_ever_a_unit_of_a_quantized_tensor(name):
    command = qconvert.commands[name]
    texts = [command.help, *(getattr(each, "help", "") for each in command.params if each.name != "max_steps")]
    assert [text for text in texts if re.search(r"\bsteps?\b", text or "")] == []
