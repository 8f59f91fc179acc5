"""Mutates the fixtures and gives them to every command that reads. Each must succeed, or a check must refuse.

usage: python tests/fuzz.py [--first SEED] [--count N] [--keep FOLDER]

A seed fixes the file and its damage. Most is done behind the CRCs and the checksum, so that it reaches the parsers.
Much of it leaves the pickle, source or manifest well formed, with a wrong type, a wrong length or a missing key inside.
"""

import argparse
import ast
import contextlib
import copy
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
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from qconvert import QconvertError
from qconvert.cli import scan_output
from qconvert.cli.inspect import show
from qconvert.engines import ENGINES, choose_engine
from qconvert.formats import artifact, read
from qconvert.formats.checkpoint.flat_entries import flat_other_entries
from qconvert.formats.checkpoint.prepared import outline
from qconvert.formats.containers.files import write_safetensors
from qconvert.formats.containers.pickler import dumps
from qconvert.formats.containers.records import Global, Record
from qconvert.formats.containers.torch_files import SavedStorage, ZipContainer, open_container
from qconvert.formats.description import describe
from qconvert.formats.float_checkpoint import read_tensors
from qconvert.formats.plain import plain_tensors, with_entries
from qconvert.formats.tensor_files import read_values
from qconvert.migrate import migrate, write_torchscript
from qconvert.migrate.state_dict import write_checkpoint
from qconvert.scan import examine
from qconvert.scan.findings import Finding

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS = sorted(path for path in FIXTURES.glob("cases/*/*/*") if path.suffix in (".pt", ".ptl"))
# The kinds that are not an ordinary TorchScript file or checkpoint of `make_cases.py`.
OTHER_KINDS = [
    path for path in sorted(FIXTURES.glob("*/**/*")) if path.suffix in (".pt", ".pt2") and path not in MODELS
]
# Files and folders of shards that other libraries wrote.
LIBRARIES = [
    path
    for path in sorted([*FIXTURES.glob("int8_checkpoints/*"), *FIXTURES.glob("int8_checkpoints/others/*")])
    if path.suffix in (".bin", ".safetensors") or any(path.glob("*.index.json"))
]
INPUTS = sorted(FIXTURES.glob("cases/*/*/inputs.npz"))
ODD_VALUES = [
    *(None, True, 0, 1, -1, 2, 3, 255, 2**31, 2**62, -(2**63), 10**30, 0.0, -1.5, 1e308, "", "2", "a.b", "\ud800\n"),
    *([], [1], [[]], [None, None], {}, {"a": 1}),
]
ODD_PICKLED = [*ODD_VALUES, float("nan"), (), (1,), (1, 2), b"a", {1}, {1: 2}, 1j]
ODD_TOKENS = ["None", "0", "-1", "1e999", "[]", "()", "{}", "self", "CONSTANTS.c99", "torch", '"\\001é"', "lambda", ""]
ODD_RECORDS = [*ODD_VALUES, float("nan"), float("inf"), (), (1,), (1, 2), b"a", {1: 2}, Global("torch", "qint8")]
ODD_EXPRESSIONS = [
    *"None 0 -1 1.5 1e999 'a' [] () {} [1,2] {'a':1} {[]:1} self state state[0] state[99] CONSTANTS.c0".split(),
    *"CONSTANTS.x __torch__.a self.a() torch.size(state) int(state) torch.append() annotate(int) range(None)".split(),
]
# The functions that may turn another exception into a refusal. Each catches around one call that parses the file's
# bytes, or around one TorchScript builtin.
CATCHING_CHECKS = {
    "containers/torch_files.py": {"zip_errors"},
    "pt2/container.py": {"parsed"},
    "containers/records.py": {"unpickle", "load"},
    "torchscript/archive.py": {"_source_text"},
    "artifact/__init__.py": {"read", "parsed_header", "_tensor"},
    "artifact/manifest.py": {"_number"},
    "checkpoint/other_entries.py": {"_parsed"},
    "checks.py": {"checked_call", "json_object"},
    "source.py": {"_parse_python", "printed"},
    "interpreter.py": {"_builtin"},
    "tensor_files.py": {"checked_safetensors", "npy_header", "array_in"},
}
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
    if makers and rng.random() < 0.25:  # a whole tensor, tuple or object is replaced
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


def mutated_syntax(data, rng):
    """Changes one part of one node, half the time within the methods that reading and migrating run."""
    try:
        tree = ast.parse(data)
    except SyntaxError:  # as torch 1.4 can write
        return mutated_source(data, rng)
    methods = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name.endswith("state__")]
    nodes = list(ast.walk(rng.choice(methods) if methods and rng.random() < 0.5 else tree))
    kinds = ast.expr | ast.stmt | ast.arg | list
    parts = [(node, name, part) for node in nodes for name, part in ast.iter_fields(node) if isinstance(part, kinds)]
    node, name, part = rng.choice([each for each in parts if each[2]] or parts)
    odd = ast.parse(rng.choice(ODD_EXPRESSIONS), mode="eval").body
    odd = copy.deepcopy(rng.choice([odd, rng.choice([odd, *(each for each in nodes if isinstance(each, ast.expr))])]))
    if not isinstance(part, list):
        setattr(node, name, odd)
    elif part and isinstance(part[0], ast.expr) and rng.random() < 0.5:
        part[rng.randrange(len(part))] = odd
    else:
        setattr(node, name, resized(part, rng))
    return ast.unparse(tree).encode()


def resized(items, rng):
    at = rng.randrange(len(items) + 1)
    return rng.choice([items[:at], items[:at] + items[at + 1 :], items[: at + 1] + items[at:], items[::-1]])


def mutated_value(value, others, rng):
    """Another type, another length, or other keys."""
    if isinstance(value, list | tuple) and rng.random() < 0.6:
        return resized(value, rng)
    if isinstance(value, dict) and value and rng.random() < 0.6:
        gone, new = rng.choice(list(value)), rng.choice([None, "", "a", 1])
        return {new if key == gone else key: item for key, item in value.items() if key != gone or new is not None}
    if type(value) is int and rng.random() < 0.4:
        return rng.choice([value + 1, value - 1, -value, float(value), 0])
    return rng.choice([rng.choice(ODD_RECORDS), rng.choice(others), rng.choice(others), [value], (value,)])


def record_places(value, put, seen):
    """Each value among a pickle's records, innermost first, with a function that puts another in its place."""
    if id(value) not in seen:
        seen.add(id(value))
        yield from inner_places(value, put, seen)
    yield value, put


def inner_places(value, put, seen):
    if isinstance(value, Record):
        for name in ("maker", "args", "entries", "state"):
            if part := getattr(value, name):
                yield from record_places(part, partial(setattr, value, name), seen)
    elif isinstance(value, tuple):
        for at, item in enumerate(value):
            yield from record_places(item, lambda new, at=at: put((*value[:at], new, *value[at + 1 :])), seen)
    elif isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from record_places(item, partial(value.__setitem__, key), seen)


def mutate_records(source, target, rng):
    """Writes a well-formed pickle in which one value has changed."""
    with source.open("rb") as file:
        container = open_container(file)
        is_zip = isinstance(container, ZipContainer)
        members = {name: container.read(name) for name in container.members} if is_zip else {"version": b"3"}
        name = "constants" if len(members.get("constants.pkl", "")) > 9 and rng.random() < 0.5 else "data"
        root = [container.unpickle(name)]
        found = list(record_places(root[0], partial(root.__setitem__, 0), set()))
        containers = [at for at, (value, _) in enumerate(found) if isinstance(value, tuple | list | dict | Record)]
        value, put = found[at := rng.choice(rng.choice([range(len(found)), containers]))]
        if isinstance(value, SavedStorage) and rng.random() < 0.5:
            data = value.read().tobytes()
            kind = Global("torch", rng.choice(["BoolStorage", "CharStorage", "QUInt4x2Storage", "ComplexFloatStorage"]))
            put(SavedStorage(kind, "", "cpu", len(data), lambda: data * 8))
        else:
            put(mutated_value(value, [other for other, _ in found[: at + 1]], rng))  # a later one could make a cycle
        for record in [value for value, _ in found if isinstance(value, Record)]:
            record.entries = record.entries if isinstance(record.entries, dict) else {}
        pickled = dumps(root[0])
        members[f"{name}.pkl"] = pickled.data
        members |= {f"{name}/{index}": storage.read().tobytes() for index, storage in enumerate(pickled.storages)}
    with zipfile.ZipFile(target, "w") as archive:
        for name, data in members.items():
            archive.writestr(f"archive/{name}", data)


def mutate_zip(source, target, rng):
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".debug_pkl")}
    pickles = [name for name, data in members.items() if re.match(rb"\x80[\x02-\x05].{7,}\.\Z", data, re.DOTALL)]
    sources = [name for name in members if name.endswith((".py", ".json"))]
    name = rng.choice(rng.choice([pickles, sources or pickles, sources or pickles, []]) or list(members))
    of_source = mutated_json if name.endswith(".json") else rng.choice([mutated_source, mutated_syntax, mutated_syntax])
    mutate = mutated_pickle if name in pickles else of_source if name in sources else mutated_bytes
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


def mutated_json(data, rng):
    found = list(places(root := [json.loads(data)]))
    holder, key = rng.choice(found)
    holder[key] = copy.deepcopy(mutated_value(holder[key], [other[other_key] for other, other_key in found], rng))
    return json.dumps(root[0], default=str).encode()


def mutate_artifact(source, target, rng):
    shutil.copyfile(source, target)
    with contextlib.suppress(QconvertError):
        model = read(source, whole=True)
        artifact.write(model, choose_engine(outline(model), rng.choice(list(ENGINES))), target)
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
        elif choice < 0.45 and manifest["program"]:
            name = rng.choice(sorted(sources := manifest["program"]["sources"]))
            sources[name] = mutated_syntax(sources[name].encode(), rng).decode()
        else:
            found = list(places(manifest))
            holder, key = rng.choice(rng.choice([found, found, found, [(manifest, key) for key in manifest]]))
            changed = mutated_value(holder[key], [other[other_key] for other, other_key in found], rng)
            holder[key] = json.loads(json.dumps(changed, default=str), parse_constant=str)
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


def mutate_safetensors(source, target, rng):
    """Changes the header, the JSON that torchao keeps within it, or a tensor's dtype, shape, name or bytes."""
    data = source.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header, data, choice = json.loads(data[8:end]), data[end:], rng.random()
    metadata, name = header.get("__metadata__") or {}, rng.choice(sorted(header.keys() - {"__metadata__"}))
    described = sorted(key for key, text in metadata.items() if "_data" in text)
    if described and choice < 0.4:
        metadata[key] = mutated_json(metadata[key := rng.choice(described)], rng).decode()
    elif choice < 0.55:
        header = json.loads(mutated_json(json.dumps(header), rng))
    elif choice < 0.75:
        first, last = header[name]["data_offsets"]
        dtype, size = rng.choice(
            [("I8", 1), ("BOOL", 1), ("F8_E4M3", 1), ("F4", 1), ("BF16", 2), ("U32", 4), ("C64", 8)]
        )
        count = (last - first) // size
        header[name] |= {
            "dtype": dtype,
            "shape": rng.choice([[count], [count, 1], [1, 1, count], header[name]["shape"]]),
        }
    elif choice < 0.85:
        endings = ["weight", "bias", "SCB", "weight_format", "scale", "zero_point", "_packed_params", "input_quantizer"]
        header[f"{rng.choice([name.rpartition('.')[0], 'a'])}.{rng.choice(endings)}"] = header.pop(name)
    else:
        at = rng.randrange(len(data))
        data = (data[:at] + rng.choice([b"\xff", b"\0", b"\x7f"]) * 8 + data[at + 8 :])[: len(data)]
    text = json.dumps(header).encode()
    target.write_bytes(len(text).to_bytes(8, "little") + text + data)


def mutate_shards(source, target, rng):
    """Changes the index or one shard, and returns the path by which to open the model."""
    shutil.copytree(source, target)
    [index], shards = target.glob("*.index.json"), sorted(target.glob("*-of-*"))
    shard, choice = rng.choice(shards), rng.random()
    if choice < 0.3:
        index.write_bytes(rng.choice([mutated_json, mutated_json, mutated_bytes])(index.read_bytes(), rng))
    elif choice < 0.4:
        shutil.copyfile(rng.choice([*source.iterdir(), *MODELS[:: len(MODELS) // 4]]), shard)
    else:
        mutate_file(source / shard.name, shard, rng)
    return index


def mutate(seed, target):
    """Returns the path of the mutated model."""
    rng = random.Random(seed)
    source = rng.choice(rng.choice([MODELS, MODELS, OTHER_KINDS, OTHER_KINDS, LIBRARIES]))
    if source.is_dir():
        return mutate_shards(source, target, rng)
    mutate_file(source, target, rng)
    return target


def mutate_file(source, target, rng):
    choice = rng.random()
    if choice < 0.08:
        target.write_bytes(mutated_bytes(source.read_bytes(), rng))
    elif choice < 0.12:
        mutate_inputs(rng.choice(INPUTS), target, rng)
    elif choice < 0.35:
        mutate_artifact(source, target, rng)
    elif source.suffix == ".safetensors":
        mutate_safetensors(source, target, rng)
    elif choice < 0.65 and source.suffix != ".pt2" and source.stem != "package":
        mutate_records(source, target, rng)
    else:
        (mutate_zip if zipfile.is_zipfile(source) else mutate_stream)(source, target, rng)


def use(path, output, rng):
    """Returns whether the file was read. What a command then writes, the reader must take."""
    key = rng.choice(["models/dynamic", "models/both.static"]) if b"extern_modules" in path.read_bytes() else None

    def inspect():
        description = describe(read(path, key=key))
        json.dumps(description, allow_nan=False)
        with contextlib.redirect_stdout(io.StringIO()):
            show(description)

    def pack():
        model = read(path, key=key, whole=True)
        artifact.write(model, choose_engine(outline(model), rng.choice(list(ENGINES))), output)

    def migrated():
        migrate(path, output, rng.choice([1, 2, 3]))

    def write_flat(tensors, flat):
        write_safetensors(with_entries(tensors, flat, dequantize=False), output, flat.metadata)

    def unpack():
        model = read(path, key=key, whole=True)
        write_flat(plain_tensors(model, dequantize=rng.random() < 0.5), flat_other_entries(model))
        succeeds(lambda: write_checkpoint(model, output))
        write_torchscript(model, output)

    succeeds(lambda: read_values(path))
    succeeds(lambda: write_flat({}, read_tensors(path)))
    is_read, found = succeeds(inspect), examine(path)  # a scan refuses nothing
    if isinstance(found, Finding):
        scan_output.rows({path: found})
    assert isinstance(found, Finding) or not is_read, "scan overlooks a model"
    for step in (pack, migrated) if is_read else (migrated,):
        if succeeds(step) and is_read:
            read(output)
    if is_read:
        succeeds(unpack)
    return is_read


def succeeds(step):
    try:
        step()
    except QconvertError as refusal:
        if error := hidden_error(refusal):
            raise error from None
        return False
    return True


def hidden_error(refusal):
    """An exception that was reported as this refusal, although no check caught it."""
    error = refusal
    while error := error.__cause__ or error.__context__:
        if not isinstance(error, QconvertError):
            catcher = error.__traceback__.tb_frame.f_code
            allowed = (names for file, names in CATCHING_CHECKS.items() if Path(catcher.co_filename).match(file))
            return None if catcher.co_name in next(allowed, ()) else error
    return None


def attempt(seed, folder):
    """Whether the mutated file was read. Anything but a check's refusal is raised."""
    shutil.rmtree(folder / "mutated", ignore_errors=True)
    (folder / "mutated").mkdir()
    with warnings.catch_warnings(action="ignore"):
        return use(mutate(seed, folder / "mutated/model"), folder / "output", random.Random(seed))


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
                    shutil.copytree(Path(folder, "mutated"), options.keep / str(seed), dirs_exist_ok=True)
    print(f"{options.count} files: {readable} read, {options.count - readable - faults} refused, {faults} faults")
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
