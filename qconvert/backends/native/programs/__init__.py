"""Int8 kernels in C, and a builder of programs that run many of them in one call. Nothing here needs torch.

Each operator is a function that adds instructions to a `Builder` and returns the `View` of its result:

    builder = Builder(choose_isa())
    x = elementwise.quantize(builder, builder.input(*builder.layout(shape, strides), FLOAT32), qparams)
    movement.output(builder, elementwise.dequantize(builder, pooling.max_pool(builder, x, ...)))
    built = builder.build()

That shape is only an example. Each call gives its own, and learns the shape of the output:

    reshaped, (output_shape, output_strides) = built.reshape([other_shape, other_strides], threads=4)
    program.run(reshaped, [(input_address, input_bytes), (output_address, output_bytes)])

An operator raises `NoKernel` for arguments that it does not take, whether they are valid or not.
"""

from qconvert.backends.native.programs import bags
from qconvert.backends.native.programs.builder import Builder
from qconvert.backends.native.programs.library import Isa, available_isas, choose_isa
from qconvert.backends.native.programs.peak import peak_rate
from qconvert.backends.native.programs.program import NativeProgram
from qconvert.backends.native.programs.values import FLOAT32, UINT8, ByteQParams, NoKernel, View

__all__ = [
    "FLOAT32",
    "UINT8",
    "Builder",
    "ByteQParams",
    "Isa",
    "NativeProgram",
    "NoKernel",
    "View",
    "available_isas",
    "bags",
    "choose_isa",
    "peak_rate",
]
