// A pair is one of a token's choices. Its place is its row in the products, or one of these.
#pragma once
#include "mxfp4.cuh"

constexpr int SKIPPED = -1;  // its index is the number of experts
constexpr int INVALID = -2;  // its index is any other that names no expert
