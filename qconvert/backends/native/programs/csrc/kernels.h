// Every kernel, written once over the primitives of the instruction set that includes this file.
//
// Types
//   Ints, Floats   LANES int32 or float values. C's arithmetic operators work on them, lane by lane.
//   Bytes          BLOCK uint8 values, in a vector of the same size.
//   Input          An activation as `dot` reads it: the uint8 value minus INPUT_OFFSET.
//   Inputs         DEPTH activations for each lane.
//   Weights        DEPTH weights for each lane.
//   Wide           DEPTH / 2 int16 values for each lane, of either factor.
// Inner product
//   dot(sums, inputs, weights)     Adds the DEPTH products of each lane to its sum. It never saturates.
//   load_weights(address)          Reads LANES * DEPTH int8 values.
//   broadcast_inputs(address)      Gives every lane the same DEPTH adjacent activations.
//   interleave_taps(inputs, taps)  Gives each of BLOCK channels a lane, with its activation from each of DEPTH taps.
//   dot_wide, broadcast_wide       As `dot` and broadcast_inputs, for Wide factors. Sums wrap modulo 2^32.
// Arithmetic
//   to_floats, fused_multiply_add, min_floats, max_floats, min_bytes, max_bytes, splat_bytes
//   upper_half(bytes)              Moves the second half of a block to the first.
//   round_to_ints(values)          Rounds half to even. Infinities saturate, and NaN counts as minus infinity.
//   round_in_range(values)         The same, for values that are known to fit int32.
//   widen(address)                 Reads LANES uint8 values as Ints.
//   narrow(ints, zero_point)       Adds the zero point to a block, and saturates it to uint8.
//
// TILE_ROWS by TILE_VECTORS accumulators fit the registers, and so do TILE_PATCHES by two.
// ISA is the variable to define, and ISA_NAME its name.
//
// An instruction set with several routes to its inner product defines HAS_ROUTES, and its own multiply_turn (see
// conv.h) of TURN_DEPTH inputs. Its `dot`, load_weights and interleave_taps then serve only depthwise layers, and take
// DEPTHWISE_DEPTH in place of DEPTH.

#ifndef HAS_ROUTES
#define TURN_DEPTH DEPTH
#define DEPTHWISE_DEPTH DEPTH
#endif

enum { BLOCK = BLOCK_VECTORS * LANES };

#include "vectors.h"

#include "bags.h"
#include "copy.h"
#include "elementwise.h"
#include "epilogue.h"
#include "pool.h"
#include "windows.h"
#include "winograd.h"

#include "conv.h"

static const Kernel all_kernels[] = {CONV_KERNELS, ELEMENTWISE_KERNELS, POOL_KERNELS, COPY_KERNELS};

const Isa ISA = {
    .name = ISA_NAME,
    .lanes = LANES,
    .depth = DEPTH,
    .turn_depth = TURN_DEPTH,
    .depthwise_depth = DEPTHWISE_DEPTH,
    .tile_rows = TILE_ROWS,
    .tile_vectors = TILE_VECTORS,
    .input_bytes = sizeof(Input),
    .input_offset = INPUT_OFFSET,
    .kernels = all_kernels,
    .kernel_count = sizeof(all_kernels) / sizeof(Kernel),
    .sum_bags = sum_bags,
};
