"""The TorchScript interpreter, against torch's own on what torch prints, and on programs that never end."""

import ast
import io
import math
from enum import Enum
from typing import NamedTuple

import pytest
import torch
from cases import members
from scripts import run

from qconvert.errors import BadFile, BadInput, OverLimit, Unsupported
from qconvert.formats.torchscript.state_host import StateHost
from qconvert.script.interpreter import Interpreter
from qconvert.script.program import Program
from qconvert.script.source import Source, printed
from qconvert.script.values import Instance

pytestmark = pytest.mark.filterwarnings("ignore")


class Span(NamedTuple):
    low: int
    high: int


class Side(Enum):
    LEFT = 1
    RIGHT = 2


def clipped(value: int, high: int | None = None) -> int:
    return value if high is None else min(value, high)


METHODS = ["numbers", "loops", "containers", "texts", "classes"]


class Language(torch.nn.Module):
    def numbers(self, a: int, b: int):
        return (
            a // b,
            a % b,
            a / b,
            -a,
            a**2,
            abs(a),
            int(a / b),
            round(a / 2),
            a & b,
            a << 2,
            float(a) // b,
            math.degrees(a),
            hex(a),
        )

    def loops(self, a: int, b: int):
        found: list[int] = []
        for index in range(abs(a), -4, -2):
            if index == b:
                continue
            if len(found) > 3:
                break
            found.append(index)
        while b < 20:
            b += 7
            if b == 9:
                return found, -1
        return found, b

    def containers(self, a: int, b: int):
        items = [a, b] * 2 + [index * a for index in range(3)]
        alias = items
        alias += [9]
        alias[-2] = 4
        table = {"a": a, "b": b}
        table["c"] = items.pop(0)
        del table["a"]
        pairs = [(key, value + at) for at, (key, value) in enumerate(table.items())]
        return items[::-2], sorted(items), pairs, table.get("z", 5), a in items, items == [a], max(items)

    def texts(self, a: int, b: int):
        text = f'{a} \t"{b}"\\'
        return (
            text,
            text.upper().split(" "),
            "-".join([str(a), str(b > 0)]),
            text[1:3],
            str([a, b] * 4),
            str(((a / 3,), {"a": 2.0}, None)),
        )

    def classes(self, a: int, b: int):
        span, side = Span(min(a, b), max(a, b)), Side.LEFT if a > 0 else Side.RIGHT
        return span.high - span[0], side == Side.LEFT, side.value, clipped(a), clipped(a, high=b)


@pytest.fixture(scope="module")
def scripted():
    for method in METHODS:
        torch.jit.export(getattr(Language, method))
    module = torch.jit.script(Language())
    torch.jit.save(module, buffer := io.BytesIO())
    sources = {name: data for name, data in members(buffer).items() if name.endswith(".py")}
    texts = {name.split("/code/")[1][:-3].replace("/", "."): data.decode() for name, data in sources.items()}
    return module, Program(texts, 3)


@pytest.mark.old_kernels
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("args", [(7, 2), (-7, 2), (5, -3), (0, 1)])
def test_a_method_gives_what_torch_gives(scripted, method, args):
    module, program = scripted
    (name,) = (name for name in program.classes if name.endswith(".Language"))
    result = Interpreter(program, [], StateHost()).run(Instance(name), method, args)
    assert repr(result) == repr(getattr(module, method)(*args))


def test_a_required_parameter_may_follow_an_optional_one():
    assert run("return (a, b, c)", 1, 2, signature="self, a: int=5, b: int, c: int=3") == (1, 2, 3)


def test_an_attribute_may_be_named_like_a_keyword():
    assert run('self.lambda = 4\nreturn getattr(self, "lambda")') == 4


def test_the_models_own_check_is_bad_input():
    with pytest.raises(BadInput, match="expected 4-d"):
        run('ops.prim.RaiseException("expected 4-d")')


@pytest.mark.parametrize(
    "body",
    [
        "return self.__class__",
        'return getattr(self, "attributes")',
        'return ("").__class__',
        'return ("{0.__class__}").format(1)',
        'return eval("1")',
        'return __import__("os")',
        "return __torch__.os.getcwd()",
        "return [item for item in [1]]",
        "return torch.mul(4611686018427387904, 4)",
    ],
)
def test_a_program_reaches_nothing_of_pythons(body):
    with pytest.raises((BadFile, BadInput, Unsupported)):
        run(body)


def test_a_format_field_is_plain_text():
    assert run('return torch.format("{0.__class__} {}", 1)') == "{0.__class__} 1"


DOUBLED = "a = 0\nb = 0\nfor _0 in range(64):\n  a = (a, a)\n  b = (b, b)\n"
LONG = "a = torch.mul([0], 100000)\nkept = []\nfor _0 in range(100000):\n  "


@pytest.mark.parametrize(
    "body",
    [
        DOUBLED + "return torch.eq(a, b)",
        DOUBLED + "return {a: 1}",
        DOUBLED + "return {1: 1}[a]",
        DOUBLED + "return torch.__contains__({1: 1}, a)",
        DOUBLED + "return torch.cat(a)",
        DOUBLED + "return str(a)",
        DOUBLED + "return a",
        DOUBLED + "self.a = a",
        LONG + "torch.append(kept, a[:])",
        LONG + "torch.append(kept, torch.mul([0], 100000))",
        LONG + "torch.count(a, 1)",
        "a = []\ntorch.append(a, a)\nreturn a",
    ],
)
def test_few_steps_cannot_do_endless_work(monkeypatch, body):
    monkeypatch.setenv("QCONVERT_MAX_ITEMS", "500000")
    with pytest.raises(OverLimit, match=r"QCONVERT_MAX_(ITEMS|NESTING)"):
        run(body)


def test_looking_up_one_item_does_not_count_the_whole_table():
    body = "found = []\nfor i in range(2000):\n  torch.append(found, torch.get(table, i))\nreturn found[-1]"
    assert run(body, {key: -key for key in range(100_000)}, signature="self, table") == -1999


@pytest.mark.parametrize("text", ['")\nimport os\n("', "\\", "\x1b[31m", "量化"])
def test_a_printed_string_is_one_plain_literal(text):
    source = printed(ast.Module([ast.Return(ast.Constant(text))], []))
    assert source.isascii() and source.isprintable() and not Source("__torch__", source).calls
    assert run(source) == text
