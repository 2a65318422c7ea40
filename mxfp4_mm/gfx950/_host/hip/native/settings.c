// The settings that ROCm's device libraries read. ROCm links each from a library of its own.

#define SETTING __attribute__((address_space(4))) const
SETTING int __oclc_ABI_version = 500, __oclc_ISA_version = 9500, __oclc_wavefrontsize_log2 = 6;
SETTING char __oclc_wavefrontsize64 = 1, __oclc_correctly_rounded_sqrt32 = 1;
SETTING char __oclc_daz_opt = 0, __oclc_finite_only_opt = 0, __oclc_unsafe_math_opt = 0;
