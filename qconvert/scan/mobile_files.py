"""Examines the flatbuffers of LiteRT, ExecuTorch and torch's lite interpreter. Each layout follows their schema."""

from mmap import mmap
from pathlib import Path

from qconvert.formats.containers.files import PRODUCER
from qconvert.scan.exports import whole_export
from qconvert.scan.findings import NEWEST_TORCH, Finding
from qconvert.scan.flatbuffers import STRING, Layout, Union, checked_root, require_bytes

LITERT, EXECUTORCH, MOBILE = "LiteRT model", "ExecuTorch program", "mobile flatbuffer"

_QUANTIZATION = {0: 4, 1: 4, 2: 4, 3: 8}  # min, max, scale, zero_point
_TENSOR = {0: 4, 3: STRING, 4: _QUANTIZATION, 7: 4}  # shape, name, quantization, shape_signature
_OPERATOR = {1: 4, 2: 4, 4: {}, 5: 1, 8: 4}  # inputs, outputs, builtin_options, custom_options, intermediates
LITERT_MODEL: dict[int, Layout] = {
    1: [{1: STRING}],  # operator_codes
    2: [{0: [_TENSOR], 1: 4, 2: 4, 3: [_OPERATOR], 4: STRING}],  # subgraphs
    3: STRING,  # description
    4: [{0: 1}],  # buffers
    5: 4,  # metadata_buffer
    6: [{0: STRING}],  # metadata
    7: [{0: [{0: STRING}], 1: [{0: STRING}], 2: STRING}],  # signature_defs
}
DESCRIPTION, BUFFERS, SIGNATURES = 3, 4, 7

# A tensor, a string, and five kinds of list.
_VALUE = Union(
    {5: {2: 4, 3: 1, 6: {}, 9: {1: STRING}}, 6: {0: STRING}, 7: {0: 8}, 8: {0: 8}, 9: {0: 1}, 10: {0: 4}, 11: {0: 4}}
)
_EXECUTION_PLAN = {
    0: STRING,  # name
    1: {0: STRING, 1: STRING},  # container_meta_type
    2: [{1: _VALUE}],  # values
    3: 4,  # inputs
    4: 4,  # outputs
    5: [{0: 4, 1: 4, 2: [{1: Union({1: {1: 4}, 2: {1: 4}})}]}],  # chains, with their calls of kernels and delegates
    6: [{0: STRING, 1: STRING}],  # operators
    7: [{0: STRING, 1: {}, 2: [{0: STRING, 1: 1}]}],  # delegates
    8: 8,  # non_const_buffer_sizes
}
EXECUTORCH_PROGRAM: dict[int, Layout] = {
    1: [_EXECUTION_PLAN],
    2: [{0: 1}],  # constant_buffer
    3: [{0: 1}],  # backend_delegate_data
    4: [{}],  # segments
    5: {1: 8},  # constant_segment
    6: [{1: 8}],  # mutable_data_segments
    7: [{0: STRING}],  # named_data
}
SEGMENTS = 4
# These lie in the extended header, which a .pte has if data follows its flatbuffer.
HEADER_MAGIC, SEGMENTS_START = slice(8, 10), slice(24, 32)

_ARGUMENTS = [{0: STRING, 1: STRING}]
_FUNCTION = {
    0: STRING,
    1: 8,
    2: [{0: STRING, 1: STRING}],
    3: 4,
    4: [STRING],
    6: {0: _ARGUMENTS, 1: _ARGUMENTS},
    7: {0: 8},
}
MOBILE_MODULE: dict[int, Layout] = {
    1: [{0: STRING, 1: STRING}],  # extra_files
    2: 4,  # methods
    4: [{1: Union({5: {3: 4, 4: 4}, 6: {0: STRING}, 16: _FUNCTION})}],  # ivalues: tensors, strings and functions
    6: [{0: 1}],  # storage_data
    7: [{0: STRING, 2: [STRING]}],  # object_types
    8: [{0: STRING, 1: STRING}],  # jit_sources
    9: 4,  # jit_constants
}
JIT_SOURCES = 8


def examine_litert(content: mmap, path: Path) -> Finding:
    model = checked_root(content, LITERT_MODEL)
    for buffer in model.tables(BUFFERS):  # a large model's data follows the flatbuffer, at an offset and with a size
        require_bytes(content, buffer.number(1, "Q") + buffer.number(2, "Q"))
    signature = next(model.tables(SIGNATURES), None)
    if signature is None or model.text(DESCRIPTION) != PRODUCER:
        return whole_export(LITERT, path)
    inputs, outputs = ([port.text(0) for port in signature.tables(side)] for side in (0, 1))
    return whole_export(LITERT, path, inputs, outputs)


def examine_executorch(content: mmap, path: Path) -> Finding:
    program = checked_root(content, EXECUTORCH_PROGRAM)
    start = int.from_bytes(content[SEGMENTS_START], "little") if content[HEADER_MAGIC] == b"eh" else 0
    for segment in program.tables(SEGMENTS):
        if size := segment.number(1, "Q"):
            require_bytes(content, start + segment.number(0, "Q") + size)
    return whole_export(EXECUTORCH, path)


def examine_mobile(content: mmap, path: Path) -> Finding:
    if not any(checked_root(content, MOBILE_MODULE).tables(JIT_SOURCES)):
        reason = f"it has only bytecode, and {NEWEST_TORCH} needs its source. Save it again from the original model."
        return Finding(MOBILE, "stranded", reason)
    reason = "torch.jit.jit_module_from_flatbuffer reads it, and runs its code. qconvert reads what that module saves"
    return Finding(MOBILE, "fine", reason)
