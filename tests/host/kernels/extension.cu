// An extension as entries write them: CUDA's names, torch's tensors, and HIP's everyday headers.
#include <ATen/Dispatch.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <hip/hip_bfloat16.h>
#include <hip/hip_ext_ocp.h>
#include <hip/hip_fp4.h>
#include <hip/hip_fp8.h>
#include <torch/extension.h>

#include <fstream>

constexpr int FORMULAS = 10, ROUNDINGS = 9;

template <class T> __global__ void scale_kernel(T* out, const T* in, float factor, int count) {
  const int i = min(blockIdx.x * blockDim.x + threadIdx.x, count - 1);
  if (blockIdx.x * blockDim.x + threadIdx.x < count) out[i] = in[i] * factor;
}

__global__ void maths_kernel(float* out, const float* in) {
  const float x = in[threadIdx.x];
  const float results[FORMULAS] = {
      fmaxf(fabsf(x), 1.f),      ldexpf(x, 3),  floorf(log2f(std::abs(x))), __expf(x),
      std::sqrt(std::fabs(x)),   tanhf(x),      powf(fabsf(x), 1.5f),       rintf(x),
      float(max(int(x), -1)),    sinf(x)};
  for (int i = 0; i < FORMULAS; ++i) out[i * blockDim.x + threadIdx.x] = results[i];
}

__global__ void round_kernel(float* out, const float* in) {
  const float x = in[threadIdx.x];
  const __bf16_2 native = __floats2bfloat162_rn(x, -x);
  const __nv_bfloat162 pair = native;
  const auto codes = __amd_cvt_floatx2_to_fp4x2_scale(__amd_floatx2_storage_t{x, 0}, __AMD_OCP_E2M1, -1);
  const float results[ROUNDINGS] = {
      __bfloat162float(__float2bfloat16(x)),
      float(hip_bfloat16(x)),
      __high2float(__habs2(pair)),
      __half2float(at::Half(__float2half(x))),
      __half2float(__hadd(__float2half(x), __float2half(1))),
      float(__hip_fp8_e4m3(x)),
      float(__hip_fp8_e5m2(x)),
      __amd_cvt_fp4x2_to_floatx2_scale(codes, __AMD_OCP_E2M1, -1)[0],
      float(__hip_fp4_e2m1(2 * x)) / 2};
  for (int i = 0; i < ROUNDINGS; ++i) out[i * blockDim.x + threadIdx.x] = results[i];
}

// Every lane adds its neighbour's number to each kind of sum.
__global__ void sum_kernel(__hip_bfloat16* sums, const float* in) {
  __shared__ float staged[64];
  const auto buffer = __builtin_amdgcn_make_buffer_rsrc(const_cast<float*>(in), 0, 256, 0x20000);
  __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, staged, 4, 4 * threadIdx.x, 0, 0, 0);
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
  __syncthreads();
  using namespace std;
  const float own = isnan(staged[threadIdx.x]) ? sqrt(2) : clamp(max(staged[threadIdx.x], 0.f), 0.f, 9.f);
  const __hip_bfloat16 x = __shfl_xor(__float2bfloat16(own), 1);
  unsafeAtomicAdd(reinterpret_cast<__hip_bfloat162*>(sums), make_bfloat162(x, x * x));
  atomicAdd(sums + 3, x);
}

torch::Tensor sums(torch::Tensor x) {
  auto out = torch::zeros(4, x.options().dtype(at::kBFloat16));
  sum_kernel<<<1, 64>>>((__hip_bfloat16*)out.data_ptr<at::BFloat16>(), x.data_ptr<float>());
  return out;
}

torch::Tensor scale(const torch::Tensor& x, double factor, int64_t beyond) {
  TORCH_CHECK(x.is_cuda() && x.is_contiguous(), "x of ", x.sizes(), " must be dense on the GPU");
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  auto out = torch::empty_like(x);
  const cudaStream_t stream = at::cuda::getCurrentCUDAStream();
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "scale", [&] {
    scale_kernel<<<(x.numel() + 63) / 64, 64, 0, stream>>>(
        out.data_ptr<scalar_t>(), x.data_ptr<scalar_t>(), factor, x.numel() + beyond);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}

static torch::Tensor apply(void (*kernel)(float*, const float*), int rows, torch::Tensor x) {
  auto out = torch::zeros({rows, x.size(0)}, torch::dtype(torch::kFloat32).device(torch::kCUDA));
  hipLaunchKernelGGL(kernel, dim3(1), dim3(x.size(0)), 0, 0, out.data_ptr<float>(), x.data_ptr<float>());
  return out;
}

std::tuple<torch::Tensor, std::vector<int64_t>> rearrange(torch::Tensor x, c10::optional<torch::Tensor> bias) {
  static torch::Tensor kept;  // outlives Python
  kept = x.view({-1, 2}).slice(0, 1, 3).t().contiguous().to(torch::kBFloat16);
  return {bias ? kept + *bias : kept, kept.sizes().vec()};
}

// Through a second tensor on the same memory, zeroes all but the first of the last column.
torch::Tensor clear_corner(torch::Tensor x) {
  using namespace torch::indexing;
  auto alias = torch::from_blob(x.data_ptr(), {x.numel() / 2, 2}, x.options());
  return alias.index_put_({Slice(1, None), -1}, 0).index({Ellipsis, 1});
}

// Takes all its inputs as one tuple, as entries do to save time on the host.
py::object column_sums(py::tuple data) {
  TORCH_CHECK_EQ(data.size(), 2);
  const auto x = data[0].cast<torch::Tensor>().contiguous(at::MemoryFormat::Contiguous);
  auto out = at::detail::empty_cuda({x.size(1)}, at::kFloat, x.device(), c10::nullopt);
  return data[1](at::sum_out(out, x, {0}));
}

std::string first_word(const std::string& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word + std::to_string(word.size());
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("scale", &scale, "times a factor", py::arg("x"), py::arg("factor") = 2.0, py::arg("beyond") = 0);
  m.def("maths", [](torch::Tensor x) { return apply(maths_kernel, FORMULAS, x); });
  m.def("round", [](torch::Tensor x) { return apply(round_kernel, ROUNDINGS, x); });
  m.def("sums", sums);
  m.def("rearrange", rearrange);
  m.def("clear_corner", clear_corner);
  m.def("column_sums", column_sums);
  m.def("first_word", first_word);
}

TORCH_LIBRARY(emulated_example, m) { m.def("scale(Tensor x, float factor, *, int beyond=0) -> Tensor"); }
TORCH_LIBRARY_FRAGMENT(emulated_example, m) { m.def("plain", &scale); }
TORCH_LIBRARY_IMPL(emulated_example, CUDA, m) { m.impl("scale", &scale); }
TORCH_LIBRARY_IMPL(emulated_example, CPU, m) {
  m.impl("scale", [](torch::Tensor x, double, int64_t) { return x.new_full({1}, x.accessor<float, 2>()[1][0]); });
}
