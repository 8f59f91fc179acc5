// Gives a program the sizes of one call.
#pragma once

#include "program.h"

// `words` is a copy of the template's, with the inputs filled in. On success it starts with a Program.
// Returns false if the program does not take these inputs.
bool derive_sizes(const Template *template, int64_t *words);
