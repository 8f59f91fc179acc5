"""Examines a .pt2, by its JSON alone."""

import re
from typing import Any

from qconvert import limits
from qconvert.errors import Unsupported
from qconvert.formats.pt2.container import DTYPES, FOLDERS, PROGRAM, Pt2Container, raw_layout, tensor_member
from qconvert.formats.pt2.higher_order import old_nodes
from qconvert.formats.pt2.model import is_own_export
from qconvert.formats.pt2.program import NEWEST_SCHEMA, OLDEST_SCHEMA
from qconvert.messages import listed
from qconvert.model.arrays import named_dtype, require
from qconvert.model.checks import entry
from qconvert.scan.commands import MIGRATE_PT2, PACK
from qconvert.scan.findings import NEWEST_TORCH, Finding

KIND = "exported program"
OPERATOR_NAMESPACE = re.compile(rb'"target":\s*"torch\.ops\.(\w{1,100})\.')
PT2E = "quantized_decomposed"
# The operators that `import torch` registers, and that a model can hold.
BUILT_IN = """aten prim prims higher_order export inductor mkl mkldnn onednn profiler quantization quantized _quantized
rngprims sparse c10d _c10d_functional _c10d_functional_autograd""".split()


def examine_pt2(container: Pt2Container) -> Finding:
    schema, zip_fault = container.schema, container.zip_fault()
    if container.is_flat:
        zip_fault = "torch does not find its members within a folder" if container.top else None
    used = set(OPERATOR_NAMESPACE.findall(container.read(PROGRAM, limits.PICKLE_BYTES)))
    foreign = sorted({name.decode() for name in used}.difference(BUILT_IN))
    if not OLDEST_SCHEMA <= schema <= NEWEST_SCHEMA:
        reason = f"{NEWEST_TORCH} and qconvert do not read its schema {schema}. Export the model again."
        return Finding(KIND, "stranded", reason)
    if _has_pickled_tensor(container):
        return Finding(KIND, "stranded", "torch.export.load unpickles some of its weights with weights_only=False")
    needs_import = f"torch.export.load lacks its {listed(foreign, 5)} operators until their library is imported"
    command = MIGRATE_PT2 if not foreign else PACK if foreign == [PT2E] else None
    try:
        has_old_nodes = b"higher_order" in used and old_nodes(container.program)
    except Unsupported as error:
        return Finding(KIND, "stranded", f"{error.cause}. {error.remedy}")
    if schema < NEWEST_SCHEMA or zip_fault:
        reason = zip_fault or f"{NEWEST_TORCH} does not read its schema {schema}"
        return Finding(KIND, "stranded", reason, command, has_program=command is PACK)
    if has_old_nodes:
        reason = f"{NEWEST_TORCH} does not read a no_grad, cond or other higher-order node as torch 2.6 wrote it"
        return Finding(KIND, "stranded", reason, command)
    if not foreign:
        return Finding(KIND, "fine", "torch.export.load reads it")
    if foreign == [PT2E] and is_own_export(container):
        return Finding(KIND, "fine", f"it is an export for PyTorch's compilers; {needs_import}")
    return Finding(KIND, "stranded", needs_import, command, has_program=command is PACK)


def _has_pickled_tensor(container: Pt2Container) -> bool:
    """Whether any tensor is pickled. Raises BadFile if a tensor's member is missing or too short."""
    is_pickled = False
    for folder in FOLDERS:
        if container.is_pickled(folder):  # one checkpoint, which torch first tries to load with weights_only=True
            continue
        require(not container.is_flat, f"the member with its {folder} is missing")
        for described in container.entries(folder).values():
            member = tensor_member(folder, described)
            require(member in container.members, f"its member {member} is missing")
            if entry(described, "use_pickle", bool):
                is_pickled = True
            else:
                needed = _stored_bytes(entry(described, "tensor_meta", dict))
                require(container.members[member].file_size >= needed, f"its member {member} is cut short")
    return is_pickled


def _stored_bytes(meta: dict[str, Any]) -> int:
    """Returns the fewest bytes that the tensor's storage needs. An uncommon dtype counts as one byte."""
    if entry(entry(meta, "device", dict), "type", str) == "meta":
        return 0
    (offset, sizes, strides), dtype = raw_layout(meta), entry(meta, "dtype", int)
    last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=False))
    return 0 if 0 in sizes else (last + 1) * named_dtype(DTYPES.get(dtype, "uint8")).itemsize
