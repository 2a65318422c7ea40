// The HIP runtime's functions that need no chip, or that need the layout of one of HIP's structs.
// The rest are Python's. The capitals are torch_device.PROPERTIES.

#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>
#include <hip/hiprtc.h>

constexpr int DIES = 8;

struct KernelFacts { int threads, lds, scratch, registers; };

template <class Out, class Value>
static hipError_t answer(Out* out, Value value) {
  if (!out) return hipErrorInvalidValue;
  *out = value;
  return hipSuccess;
}

static hipError_t only_device(int index) { return index ? hipErrorInvalidDevice : hipSuccess; }

extern "C" {

hipError_t emulator_kernel_facts(const void* function, KernelFacts*);
hipError_t emulator_launch(const void* function, dim3 grid, dim3 block, size_t lds, hipStream_t, void** arguments, void** extra);
hipError_t emulator_lacks(const char* what);

void __hipUnregisterFatBinary(void*) {}

// What <<<...>>> says, on its way to the launch stub. An argument may launch too.
static thread_local struct { dim3 grid, block; size_t lds; hipStream_t stream; } pending[16];
static thread_local int depth;
hipError_t __hipPushCallConfiguration(dim3 grid, dim3 block, size_t lds, hipStream_t stream) {
  return pending[depth++ % 16] = {grid, block, lds, stream}, hipSuccess;
}
hipError_t __hipPopCallConfiguration(dim3* grid, dim3* block, size_t* lds, hipStream_t* stream) {
  const auto& top = pending[--depth % 16];
  return *grid = top.grid, *block = top.block, *lds = top.lds, *stream = top.stream, hipSuccess;
}

// There is one device, work has finished when its call returns, and all of LDS is always allowed.
#define SUCCEEDS(name) extern "C" hipError_t succeeds_##name() asm(#name); hipError_t succeeds_##name() { return hipSuccess; }
SUCCEEDS(hipInit) SUCCEEDS(hipDeviceSynchronize) SUCCEEDS(hipDeviceReset) SUCCEEDS(hipSetDeviceFlags)
SUCCEEDS(hipStreamSynchronize) SUCCEEDS(hipStreamQuery) SUCCEEDS(hipStreamDestroy)
SUCCEEDS(hipEventSynchronize) SUCCEEDS(hipEventQuery) SUCCEEDS(hipMemPrefetchAsync) SUCCEEDS(hipMemAdvise)
SUCCEEDS(hipFuncSetAttribute) SUCCEEDS(hipFuncSetCacheConfig) SUCCEEDS(hipDeviceSetCacheConfig)
hipError_t hipGetDevice(int* index) { return answer(index, 0); }
hipError_t hipGetDeviceCount(int* count) { return answer(count, 1); }
hipError_t hipDeviceGet(hipDevice_t* device, int index) { return *device = 0, only_device(index); }
hipError_t hipSetDevice(int index) { return only_device(index); }
hipError_t hipDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }
hipError_t hipHostGetDevicePointer(void** out, void* pointer, unsigned) { return answer(out, pointer); }
hipError_t hipRuntimeGetVersion(int* version) { return answer(version, HIP_VERSION); }
hipError_t hipDriverGetVersion(int* version) { return answer(version, HIP_VERSION); }

hipError_t hipDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 1, *greatest = -1, hipSuccess;
}

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
  return *free = *total = TOTAL_MEMORY, hipSuccess;
}

#define COPIES(name, From, kind)                                                         \
  hipError_t name##Async(void* to, From* from, size_t n, hipStream_t stream) {          \
    return hipMemcpyAsync(to, from, n, kind, stream);                                   \
  }                                                                                     \
  hipError_t name(void* to, From* from, size_t n) { return hipMemcpy(to, from, n, kind); }
COPIES(hipMemcpyHtoD, const void, hipMemcpyHostToDevice)
COPIES(hipMemcpyDtoH, void, hipMemcpyDeviceToHost)
COPIES(hipMemcpyDtoD, void, hipMemcpyDeviceToDevice)

hipError_t hipMallocPitch(void** pointer, size_t* pitch, size_t width, size_t height) {
  return *pitch = (width + 255) / 256 * 256, hipMalloc(pointer, *pitch * height);
}
hipError_t hipMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                            size_t height, hipMemcpyKind kind, hipStream_t stream) {
  for (size_t row = 0; row < height; ++row)
    (void)hipMemcpyAsync((char*)to + row * to_pitch, (const char*)from + row * from_pitch, width, kind, stream);
  return hipSuccess;
}
hipError_t hipMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                       size_t height, hipMemcpyKind kind) {
  return hipMemcpy2DAsync(to, to_pitch, from, from_pitch, width, height, kind, nullptr);
}

hipError_t hipLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t lds, hipStream_t stream) {
  return emulator_launch(function, grid, block, unsigned(lds), stream, arguments, nullptr);
}
#define SAME_AS(name, other) asm(".globl " #name "\n" #name " = " #other);
SAME_AS(hipLaunchCooperativeKernel, hipLaunchKernel) SAME_AS(hipExtLaunchKernel, hipLaunchKernel)

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height,
                                 unsigned depth, unsigned lds, hipStream_t stream, void** arguments, void** extra) {
  return emulator_launch(function, {x, y, z}, {width, height, depth}, lds, stream, arguments, extra);
}

// Its grid counts threads, not workgroups.
hipError_t hipExtModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned width,
                                    unsigned height, unsigned depth, size_t lds, hipStream_t stream,
                                    void** arguments, void** extra) {
  if (!width || !height || !depth) return hipErrorInvalidConfiguration;
  if (x % width || y % height || z % depth) return emulator_lacks("launches of partial workgroups");
  return hipModuleLaunchKernel(function, x / width, y / height, z / depth, width, height, depth, lds, stream, arguments, extra);
}

hipError_t hipOccupancyMaxPotentialBlockSize(int* grid, int* block, const void* function, size_t lds, int limit) {
  KernelFacts facts = {};
  if (const hipError_t error = emulator_kernel_facts(function, &facts)) return error;
  for (int threads = WARP_SIZE, most = 0, count; threads <= facts.threads && (!limit || threads <= limit); threads += WARP_SIZE) {
    (void)hipOccupancyMaxActiveBlocksPerMultiprocessor(&count, function, threads, lds);
    if (count * threads >= most) most = count * threads, *block = threads, *grid = count * MULTI_PROCESSOR_COUNT;
  }
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* out, int index) {
  hipDeviceProp_t chip = {.name = NAME, .gcnArchName = GCNARCHNAME};
  chip.major = MAJOR, chip.minor = MINOR;
  chip.multiProcessorCount = MULTI_PROCESSOR_COUNT;
  chip.warpSize = WARP_SIZE;
  chip.clockRate = CLOCK_RATE;
  chip.memoryClockRate = MEMORY_CLOCK_RATE;
  chip.memoryBusWidth = MEMORY_BUS_WIDTH;
  chip.totalGlobalMem = TOTAL_MEMORY;
  chip.l2CacheSize = L2_CACHE_SIZE;
  chip.regsPerBlock = chip.regsPerMultiprocessor = REGS_PER_MULTIPROCESSOR;
  chip.sharedMemPerBlock = chip.sharedMemPerBlockOptin = SHARED_MEMORY_PER_BLOCK;
  chip.sharedMemPerMultiprocessor = SHARED_MEMORY_PER_MULTIPROCESSOR;
  chip.maxSharedMemoryPerMultiProcessor = SHARED_MEMORY_PER_MULTIPROCESSOR;
  chip.maxThreadsPerBlock = MAX_THREADS_PER_BLOCK;
  chip.maxThreadsPerMultiProcessor = MAX_THREADS_PER_MULTI_PROCESSOR;
  for (int& size : chip.maxThreadsDim) size = MAX_THREADS_PER_BLOCK;
  for (int& size : chip.maxGridSize) size = 65536;
  chip.maxGridSize[0] = __INT_MAX__;
  chip.concurrentKernels = chip.cooperativeLaunch = chip.managedMemory = 1;
  return index ? only_device(index) : answer(out, chip);
}

hipError_t hipDeviceGetAttribute(int* out, hipDeviceAttribute_t attribute, int index) {
  hipDeviceProp_t chip;
  if (const hipError_t error = hipGetDeviceProperties(&chip, index)) return error;
#define ATTRIBUTE(name, value) case hipDeviceAttribute##name: return answer(out, value);
  switch (attribute) {
    ATTRIBUTE(MultiprocessorCount, chip.multiProcessorCount)
    ATTRIBUTE(PhysicalMultiProcessorCount, chip.multiProcessorCount)
    ATTRIBUTE(NumberOfXccs, DIES)
    ATTRIBUTE(WarpSize, chip.warpSize)
    ATTRIBUTE(ClockRate, chip.clockRate)
    ATTRIBUTE(ComputeCapabilityMajor, chip.major)
    ATTRIBUTE(ComputeCapabilityMinor, chip.minor)
    ATTRIBUTE(L2CacheSize, chip.l2CacheSize)
    ATTRIBUTE(ManagedMemory, chip.managedMemory)
    ATTRIBUTE(CooperativeLaunch, chip.cooperativeLaunch)
    ATTRIBUTE(MaxRegistersPerBlock, chip.regsPerBlock)
    ATTRIBUTE(MaxRegistersPerMultiprocessor, chip.regsPerMultiprocessor)
    ATTRIBUTE(MaxSharedMemoryPerBlock, chip.sharedMemPerBlock)
    ATTRIBUTE(SharedMemPerBlockOptin, chip.sharedMemPerBlock)
    ATTRIBUTE(SharedMemPerMultiprocessor, chip.sharedMemPerMultiprocessor)
    ATTRIBUTE(MaxSharedMemoryPerMultiprocessor, chip.sharedMemPerMultiprocessor)
    ATTRIBUTE(MaxThreadsPerBlock, chip.maxThreadsPerBlock)
    ATTRIBUTE(MaxThreadsPerMultiProcessor, chip.maxThreadsPerMultiProcessor)
    ATTRIBUTE(MaxBlockDimX, chip.maxThreadsDim[0])
    ATTRIBUTE(MaxBlockDimY, chip.maxThreadsDim[1])
    ATTRIBUTE(MaxBlockDimZ, chip.maxThreadsDim[2])
    ATTRIBUTE(MaxGridDimX, chip.maxGridSize[0])
    ATTRIBUTE(MaxGridDimY, chip.maxGridSize[1])
    ATTRIBUTE(MaxGridDimZ, chip.maxGridSize[2])
    default: return emulator_lacks("this attribute of hipDeviceGetAttribute");
  }
}

hipError_t hipFuncGetAttributes(hipFuncAttributes* out, const void* function) {
  KernelFacts facts = {};
  if (const hipError_t error = emulator_kernel_facts(function, &facts)) return error;
  hipFuncAttributes attributes = {};
  attributes.maxThreadsPerBlock = facts.threads;
  attributes.sharedSizeBytes = facts.lds;
  attributes.maxDynamicSharedSizeBytes = SHARED_MEMORY_PER_BLOCK - facts.lds;
  attributes.localSizeBytes = facts.scratch;
  attributes.numRegs = facts.registers;
  return answer(out, attributes);
}

hipError_t hipFuncGetAttribute(int* out, hipFunction_attribute attribute, hipFunction_t function) {
  KernelFacts facts = {};
  if (const hipError_t error = emulator_kernel_facts(function, &facts)) return error;
  switch (attribute) {
    case HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return answer(out, facts.threads);
    case HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return answer(out, facts.lds);
    case HIP_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: return answer(out, facts.scratch);
    case HIP_FUNC_ATTRIBUTE_NUM_REGS: return answer(out, facts.registers);
    default: return emulator_lacks("this attribute of hipFuncGetAttribute");
  }
}

#define ERRORS(ERROR)                                                 \
  ERROR(hipSuccess, "no error")                                       \
  ERROR(hipErrorInvalidValue, "invalid argument")                     \
  ERROR(hipErrorInvalidConfiguration, "invalid configuration argument") \
  ERROR(hipErrorInvalidSymbol, "invalid device symbol")               \
  ERROR(hipErrorInvalidDeviceFunction, "invalid device function")     \
  ERROR(hipErrorInvalidDevice, "invalid device ordinal")              \
  ERROR(hipErrorInvalidImage, "device kernel image is invalid")       \
  ERROR(hipErrorFileNotFound, "file not found")                       \
  ERROR(hipErrorInvalidHandle, "invalid resource handle")             \
  ERROR(hipErrorNotFound, "named symbol not found")                   \
  ERROR(hipErrorLaunchFailure, "unspecified launch failure")          \
  ERROR(hipErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing")
#define NAME_OF(error, text) case error: return #error;
#define TEXT_OF(error, text) case error: return text;

const char* hipGetErrorName(hipError_t error) {
  switch (error) { ERRORS(NAME_OF) default: return "hipErrorUnknown"; }
}

const char* hipGetErrorString(hipError_t error) {
  switch (error) { ERRORS(TEXT_OF) default: return "unknown error"; }
}

hiprtcResult hiprtcVersion(int* major, int* minor) {
  return *major = HIP_VERSION_MAJOR, *minor = HIP_VERSION_MINOR, HIPRTC_SUCCESS;
}

const char* hiprtcGetErrorString(hiprtcResult result) {
  if (result == HIPRTC_ERROR_COMPILATION) return "HIPRTC_ERROR_COMPILATION";
  return result ? "HIPRTC_ERROR_INVALID_INPUT" : "HIPRTC_SUCCESS";
}

}
