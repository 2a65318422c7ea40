// The operands that the macro ROUNDS_A selects.
#pragma once
#if ROUNDS_A
#include "fp4_operands.cuh"
#else
#include "bf16_operands.cuh"
#endif
