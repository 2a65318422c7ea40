// The stand-in for torch's streams and device guards, under their CUDA and their HIP names.
#pragma once

#include <emulator/tensor.h>

extern "C" hipStream_t emulator_current_stream();

namespace c10::cuda {

class CUDAStream {
 public:
  explicit CUDAStream(hipStream_t handle) : handle(handle) {}
  hipStream_t stream() const { return handle; }
  operator hipStream_t() const { return handle; }
  void synchronize() const {}

 private:
  hipStream_t handle;
};

inline CUDAStream getCurrentCUDAStream(DeviceIndex = 0) { return CUDAStream(emulator_current_stream()); }
inline CUDAStream getDefaultCUDAStream(DeviceIndex = 0) { return CUDAStream(nullptr); }
inline DeviceIndex current_device() { return 0; }

inline hipDeviceProp_t* getCurrentDeviceProperties() {
  static hipDeviceProp_t properties;
  return static_cast<void>(hipGetDeviceProperties(&properties, 0)), &properties;
}

using CUDAGuard = Guard;
using OptionalCUDAGuard = Guard;

using HIPStream = CUDAStream;
using HIPStreamMasqueradingAsCUDA = CUDAStream;
using HIPGuard = Guard;
using HIPGuardMasqueradingAsCUDA = Guard;
using OptionalHIPGuard = Guard;
using OptionalHIPGuardMasqueradingAsCUDA = Guard;
inline CUDAStream getCurrentHIPStream(DeviceIndex = 0) { return getCurrentCUDAStream(); }
inline CUDAStream getCurrentHIPStreamMasqueradingAsCUDA(DeviceIndex = 0) { return getCurrentCUDAStream(); }
inline CUDAStream getDefaultHIPStream(DeviceIndex = 0) { return getDefaultCUDAStream(); }
inline CUDAStream getDefaultHIPStreamMasqueradingAsCUDA(DeviceIndex = 0) { return getDefaultCUDAStream(); }

}  // namespace c10::cuda

namespace c10::hip { using namespace cuda; }
namespace at::cuda { inline int warp_size() { return getCurrentDeviceProperties()->warpSize; } }

#define C10_CUDA_CHECK(call)                                                     \
  do {                                                                           \
    const hipError_t status = call;                                              \
    TORCH_CHECK(status == hipSuccess, "HIP error: ", hipGetErrorString(status)); \
  } while (0)
#define C10_HIP_CHECK C10_CUDA_CHECK
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(hipGetLastError())
#define C10_HIP_KERNEL_LAUNCH_CHECK C10_CUDA_KERNEL_LAUNCH_CHECK
