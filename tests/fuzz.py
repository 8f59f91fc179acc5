"""Mutates the fixtures and gives them to every command that reads. Each must succeed, or refuse with a message.

usage: python tests/fuzz.py [--first SEED] [--count N] [--keep FOLDER]

A seed fixes the file and its damage. Most is done behind the CRCs and the checksum, so that it reaches the parsers.
"""

import argparse
import contextlib
import io
import itertools
import json
import pickle
import pickletools
import random
import re
import shutil
import sys
import tempfile
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from qconvert import QconvertError
from qconvert.cli.inspect import show
from qconvert.engines import ENGINES, choose_engine
from qconvert.formats import artifact, read
from qconvert.formats.description import describe
from qconvert.formats.files import write_safetensors
from qconvert.formats.plain import plain_tensors
from qconvert.formats.tensor_files import read_values
from qconvert.migrate import migrate, write_state_dict, write_torchscript

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS = sorted(path for path in FIXTURES.glob("cases/*/*/*") if path.suffix in (".pt", ".ptl"))
INPUTS = sorted(FIXTURES.glob("cases/*/*/inputs.npz"))
ODD_VALUES = [
    *(None, True, 0, 1, -1, 2, 3, 255, 2**31, 2**62, -(2**63), 10**30, 0.0, -1.5, 1e308, "", "2", "a.b", "\ud800\n"),
    *([], [1], [[]], [None, None], {}, {"a": 1}),
]
ODD_PICKLED = [*ODD_VALUES, float("nan"), (), (1,), (1, 2), b"a", {1}, {1: 2}, 1j]
ODD_TOKENS = ["None", "0", "-1", "1e999", "[]", "()", "{}", "self", "CONSTANTS.c99", "torch", '"\\001é"', "lambda", ""]
TOKEN = re.compile(r'"[^"\n]*"|[\w.]+|\w+')


def mutated_bytes(data, rng):
    data, at = bytearray(data), rng.randrange(len(data) + 1)
    size = rng.choice([1, 1, 2, 4, 8])
    data[at : at + rng.choice([0, size, size, size, len(data)])] = rng.choice(
        [rng.randbytes(size), b"\xff" * size, b""]
    )
    return bytes(data)


def mutated_pickle(data, rng, start=0):
    """Swaps one instruction, mostly one that pushes a value, for an odd value or another of the same pickle."""
    stream = io.BytesIO(data)
    stream.seek(start)
    instructions = list(pickletools.genops(stream))
    spans = [(op, at, following[2]) for (op, _, at), following in itertools.pairwise(instructions)]
    pushes = [span for span in spans if not span[0].stack_before and len(span[0].stack_after) == 1]
    makers = [span for span in spans if span[0].name in ("REDUCE", "BUILD", "TUPLE", "TUPLE2", "SETITEMS", "APPENDS")]
    pool = rng.choice([pushes, pushes, spans])
    (_, begin, end), (_, other_begin, other_end) = rng.choice(pool), rng.choice(pool)
    odd = pickletools.optimize(pickle.dumps(rng.choice(ODD_PICKLED), 2))[2:-1]
    if makers and rng.random() < 0.25:  # a whole tensor, tuple or object gives way
        end = rng.choice(makers)[2]
        return data[:end] + pickle.POP + rng.choice([odd, data[other_begin:other_end]]) + data[end:]
    return data[:begin] + rng.choice([odd, data[other_begin:other_end]]) + data[end:]


def mutated_source(data, rng):
    text = data.decode()
    lines, tokens = text.split("\n"), list(TOKEN.finditer(text))
    if not tokens or rng.random() < 0.3:
        lines[rng.randrange(len(lines))] = rng.choice(["", rng.choice(lines)])
        return "\n".join(lines).encode()
    token = rng.choice(tokens)
    return (
        text[: token.start()] + rng.choice([rng.choice(ODD_TOKENS), rng.choice(tokens)[0]]) + text[token.end() :]
    ).encode()


def mutate_zip(source, target, rng):
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".debug_pkl")}
    pickles = [name for name in members if name.endswith(("data.pkl", "constants.pkl")) and len(members[name]) > 9]
    sources = [name for name in members if name.endswith(".py")]
    name = rng.choice(rng.choice([pickles, pickles, sources or pickles, list(members)]))
    mutate = mutated_pickle if name in pickles else mutated_source if name in sources else mutated_bytes
    members[name] = rng.choice([mutate] * 5 + [mutated_bytes])(members[name], rng)
    if rng.random() < 0.03:
        del members[name]
    with zipfile.ZipFile(target, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def mutate_stream(source, target, rng):
    stream = io.BytesIO(data := source.read_bytes())
    for _ in range(3):  # the magic number, the protocol and the system
        list(pickletools.genops(stream))
    target.write_bytes(mutated_pickle(data, rng, stream.tell()))


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutate_artifact(source, target, rng):
    shutil.copyfile(source, target)
    with contextlib.suppress(QconvertError):
        model = read(source)
        artifact.write(model, choose_engine(model, rng.choice(list(ENGINES))), target)
        with safe_open(target, "numpy") as file:
            header = json.loads(file.metadata()[artifact.METADATA_KEY])
        tensors, manifest, choice = safetensors.numpy.load_file(target), header["manifest"], rng.random()
        if choice < 0.1:
            target.write_bytes(mutated_bytes(target.read_bytes(), rng))
            return
        if choice < 0.3:
            tensor = tensors[name := rng.choice(sorted(tensors))]
            reshaped = [tensor[None], tensor.reshape(-1), tensor.reshape(-1)[:0], np.zeros_like(tensor)]
            tensors[name] = rng.choice(
                [*reshaped, tensor.astype(rng.choice(["?", "i1", "u1", "i8", "f2", "f8", "c8"]))]
            )
        else:
            found = list(places(manifest))
            (holder, key), (other, other_key) = rng.choice(found), rng.choice(found)
            holder[key] = json.loads(json.dumps(rng.choice([rng.choice(ODD_VALUES), other[other_key]])))
            if rng.random() < 0.1:
                del holder[key]
        header["checksum"] = artifact.checksum(manifest, tensors)
        write_safetensors(tensors, target, {artifact.METADATA_KEY: json.dumps(header)})


def mutate_inputs(source, target, rng):
    with zipfile.ZipFile(source) as archive:
        array = archive.read(archive.namelist()[0])
    header, rest = array[10:128], array[128:]  # after the magic number, the version and the header's length
    header = rng.choice([mutated_bytes, mutated_source])(header, rng)
    with zipfile.ZipFile(target, "w") as archive:
        archive.writestr("x.npy", array[:8] + len(header).to_bytes(2, "little") + header + rest)


def mutate(seed, target):
    rng = random.Random(seed)
    source, choice = rng.choice(MODELS), rng.random()
    if choice < 0.08:
        target.write_bytes(mutated_bytes(source.read_bytes(), rng))
    elif choice < 0.12:
        mutate_inputs(rng.choice(INPUTS), target, rng)
    elif choice < 0.35:
        mutate_artifact(source, target, rng)
    else:
        (mutate_zip if zipfile.is_zipfile(source) else mutate_stream)(source, target, rng)


def use(path, output, rng):
    """Returns whether the file was read. What a command then writes, the reader must take."""

    def inspect():
        description = describe(read(path))
        json.dumps(description, allow_nan=False)
        with contextlib.redirect_stdout(io.StringIO()):
            show(description)

    def pack():
        model = read(path)
        artifact.write(model, choose_engine(model, rng.choice(list(ENGINES))), output)

    def migrated():
        migrate(path, output, rng.choice([1, 2, 3]))

    def unpack():
        model = read(path)
        write_safetensors(plain_tensors(model, dequantize=rng.random() < 0.5), output)
        with contextlib.suppress(QconvertError):
            write_state_dict(model, output)
        write_torchscript(model, output)

    succeeds(lambda: read_values(path))
    is_read = succeeds(inspect)
    for step in (pack, migrated) if is_read else (migrated,):
        if succeeds(step) and is_read:
            read(output)
    if is_read:
        succeeds(unpack)
    return is_read


def succeeds(step):
    try:
        step()
    except QconvertError:
        return False
    return True


def attempt(seed, folder):
    """Whether the mutated file was read. Anything but a clear refusal is raised."""
    with warnings.catch_warnings(action="ignore"):
        mutate(seed, folder / "mutated")
        return use(folder / "mutated", folder / "output", random.Random(seed))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--keep", type=Path, help="a folder for the files that show a fault")
    options = parser.parse_args()
    faults = readable = 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(options.first, options.first + options.count):
            try:
                readable += attempt(seed, Path(folder))
            except Exception as error:
                faults += 1
                place = traceback.extract_tb(error.__traceback__)[-1]
                print(f"seed {seed}: {Path(place.filename).name}:{place.lineno}: {error!r:.200}", flush=True)
                if options.keep:
                    shutil.copyfile(Path(folder, "mutated"), options.keep / f"{seed}.bin")
    print(f"{options.count} files: {readable} read, {options.count - readable - faults} refused, {faults} faults")
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
