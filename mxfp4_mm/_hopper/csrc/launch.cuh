// How a launcher starts a kernel.
#pragma once
#include "call.cuh"
#include "layer.cuh"

// What becomes of A. Each family is built once for each mode, which it finds in MODE.
enum Mode {
  ROUNDED,    // rounded to MXFP4
  UNROUNDED,  // left as it is
  NARROWED,   // rounded to MXFP4, and multiplied on the FP8 unit
};

inline Problem problem_of(const Call& call) {
  return {call.a, call.b, call.scales, call.c, call.a_pitch, call.m, call.n, call.k};
}

// These return null, or the text of the error.
inline const char* text_of(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // or torch would report it again, as its own
  return cudaGetErrorString(error);
}

// Loads a kernel onto the current GPU. Left to its first launch, that could wait for the GPU.
template <class Kernel> const char* load_kernel(Kernel kernel, u32 most_shared = 0) {
  constexpr auto MOST_SHARED = cudaFuncAttributeMaxDynamicSharedMemorySize;
  return text_of(cudaFuncSetAttribute(kernel, MOST_SHARED, most_shared));
}

struct Launch {
  dim3 grid;  // the blocks along z make a cluster
  u32 threads, shared;
  cudaStream_t stream;
  bool early = false;  // may start before the previous kernel ends, and then waits for it itself

  template <class... Arguments>
  const char* operator()(void (*kernel)(Arguments...), const Arguments&... arguments) const {
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t launch = {grid, dim3(threads), shared, stream, attributes, 0};
    if (grid.z > 1) {
      attributes[launch.numAttrs].id = cudaLaunchAttributeClusterDimension;
      attributes[launch.numAttrs++].val.clusterDim = {1, 1, grid.z};
    }
    if (early) {
      attributes[launch.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[launch.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    const void* pointers[] = {&arguments...};
    return text_of(cudaLaunchKernelExC(&launch, (const void*)kernel, (void**)pointers));
  }
};

// A family defines the templates `load` and `launch`.
#define LAUNCHER(name, ...)                                                         \
  extern "C" const char* load_for_##name() { return load<__VA_ARGS__>(); }          \
  extern "C" const char* name(const Call* call) { return launch<__VA_ARGS__>(*call); }
