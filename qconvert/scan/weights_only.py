"""What `torch.load` of the newest torch accepts in a pickle, by default. A test compares this with torch's own list."""

import pickle
import pickletools

from qconvert.formats.containers.records import Global, Vocabulary
from qconvert.formats.containers.torch_files import FLOAT8_DTYPES, STORAGE_TYPES
from qconvert.messages import listed

OPCODES = {
    getattr(pickle, name)
    for name in """APPEND APPENDS BINFLOAT BINGET BININT BININT1 BININT2 BINPERSID BINPUT BINUNICODE BUILD EMPTY_DICT
    EMPTY_LIST EMPTY_SET EMPTY_TUPLE GLOBAL LONG1 LONG_BINGET LONG_BINPUT MARK NEWFALSE NEWOBJ NEWTRUE NONE PROTO REDUCE
    SETITEM SETITEMS SHORT_BINSTRING STOP TUPLE TUPLE1 TUPLE2 TUPLE3""".split()
}
OPCODE_NAMES = {opcode.code.encode("latin-1"): opcode.name for opcode in pickletools.opcodes}
DTYPES = [
    *"bool bfloat16 float16 float32 float64 float4_e2m1fn_x2 float8_e5m3fnu bcomplex32 complex32 complex64".split(),
    *"complex128 bits8 bits16 bits1x8 bits2x4 bits4x2 qint8 qint32 quint8 quint4x2 quint2x4".split(),
    *FLOAT8_DTYPES,
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (*range(1, 9), 16, 32, 64)),
]
QSCHEMES = """per_tensor_affine per_tensor_symmetric per_channel_affine per_channel_symmetric
per_channel_affine_float_qparams""".split()
REBUILT = """tensor tensor_v2 tensor_v3 qtensor sparse_tensor parameter parameter_with_state wrapper_subclass
meta_tensor_no_storage device_tensor_from_numpy device_tensor_from_cpu_tensor""".split()
SPARSE_TENSORS = [f"{name}Tensor" for name in "BFloat16 Byte Char Double Float Half Int Long Short".split()]
TENSORS = [*SPARSE_TENSORS, "BoolTensor"]
STORAGES = [name for name in STORAGE_TYPES if name != "UntypedStorage"]
NAMES_BY_MODULE = {
    "_codecs": ["encode"],
    "builtins": ["bytearray", "complex", "set"],
    "collections": ["Counter", "OrderedDict"],
    "torch": ["Size", "Tensor", "device", *DTYPES, *QSCHEMES, *TENSORS, *STORAGES],
    "torch._tensor": ["_rebuild_from_type_v2"],
    "torch._utils": [f"_rebuild_{name}" for name in REBUILT],
    "torch.cuda": [*TENSORS, *(name for name in STORAGES if not name.startswith("Q"))],
    "torch.cuda.sparse": SPARSE_TENSORS,
    "torch.nn.parameter": ["Parameter"],
    "torch.serialization": ["_get_layout"],
    "torch.sparse": SPARSE_TENSORS,
    "torch.storage": ["TypedStorage", "UntypedStorage"],
}
GLOBALS = {Global(module, name) for module, names in NAMES_BY_MODULE.items() for name in names}
# Protocol 2, which torch writes, has Python 2's name for the builtins.
ALLOWED = GLOBALS | {Global("__builtin__", name) for name in NAMES_BY_MODULE["builtins"]}
LONGEST_NAME = 100


def refused(vocabulary: Vocabulary) -> str | None:
    """Describes what `weights_only=True` refuses in the pickle, or returns None."""
    if names := [str(each)[:LONGEST_NAME] for each in vocabulary.globals if each not in ALLOWED]:
        return listed(names, 1)
    if opcodes := vocabulary.opcodes - OPCODES:
        return f"the pickle opcode {OPCODE_NAMES[max(opcodes)]}"
    return None
