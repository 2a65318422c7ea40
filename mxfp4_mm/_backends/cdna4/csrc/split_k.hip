// For few rows: the entry's kernel, on the operands that ROUNDS_A selects.
#if ROUNDS_A
#include "fp4_operands.cuh"
#else
#include "bf16_operands.cuh"
#endif

#include "bias.cuh"
#include "counted.cuh"
