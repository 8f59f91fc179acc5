Memory = tuple[int, int]  # an address, and a size in bytes. (0, 0) stands for an absent buffer.

def isas() -> list[tuple[str, int, int, int, int, int, int, int, int]]:
    """The name and sizes of each instruction set that this CPU runs, slowest first."""

def struct_sizes() -> dict[str, int]:
    """The size in bytes of each struct that Python passes to C, except for the parameters of kernels."""

def opcode(name: str, parameter_bytes: int, /) -> int:
    """The number of the kernel with this name, or -1 if there is none whose parameters have this size."""

def reshape(
    template: int, groups: list[tuple[int, ...]], threads: int, /
) -> tuple[bytearray, list[tuple[int, ...]]] | None:
    """The Program that the Template at an address gives for these inputs, and its results.

    None if it does not take them.
    """

def run(
    program: bytearray, externals: list[Memory], workspace: Memory, parallel_for: int, seconds: Memory = (0, 0), /
) -> int:
    """Run a Program, and return 0. If the workspace is too small, run nothing and return the size that it needs.

    `seconds` has a float64 for each instruction, to which its time is added.
    """

def sum_bags(
    isa: int,
    table: int,
    indices: Memory,
    offsets: Memory,
    weights: Memory,
    output: Memory,
    is_pruned: bool,
    parallel_for: int,
    /,
) -> bool:
    """Fill `output` with a sum for each bag. False if an index or an offset is out of range.

    If the table `is_pruned`, an index of -1 is skipped.
    """

def recurrent(
    torch: int,
    product: int,
    batch_sizes: Memory,
    from_input: Memory,
    output: Memory,
    hidden: Memory,
    cell: Memory,
    hidden_size: int,
    threads: int,
    is_reversed: bool,
    /,
) -> bool:
    """Run the time steps that csrc/recurrent.h describes, and return whether that succeeded."""
