"""Runs a few lines of TorchScript source in qconvert's interpreter."""

import textwrap

from qconvert.formats.torchscript.state_host import StateHost
from qconvert.script.interpreter import Interpreter
from qconvert.script.program import Program
from qconvert.script.values import Instance


def run(body, *args, signature="self"):
    source = f"class M(Module):\n  def forward({signature}):\n{textwrap.indent(body, '    ')}\n"
    return Interpreter(Program({"__torch__": source}, 3), [], StateHost()).run(Instance("__torch__.M"), "forward", args)
