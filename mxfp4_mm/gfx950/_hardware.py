"""The sizes of an MI355X."""

COMPUTE_UNITS = 256
SIMDS_PER_CU = 4
WAVES_PER_SIMD = 8
LANES = 64
MAX_THREADS = 1024
VECTOR_REGISTERS = 512  # a SIMD lane's, shared by its waves; VGPRs and AGPRs together
SCALAR_REGISTERS = 800  # a SIMD's
LDS_BYTES = 160 * 1024
CACHE_LINE = 128

# What fresh memory and registers hold here: NaN as a float or a scale, out of range as an offset.
POISON = 0xFF

_VECTOR_GRANULE = 8
_SCALAR_GRANULE = 16
_LDS_GRANULE = 1280


def resident_workgroups(waves: int, vector_registers: int, scalar_registers: int, lds: int) -> int:
    """How many workgroups of this size the whole chip holds at once."""
    waves_per_simd = min(
        WAVES_PER_SIMD,
        _fitting(VECTOR_REGISTERS, vector_registers, _VECTOR_GRANULE),
        _fitting(SCALAR_REGISTERS, scalar_registers, _SCALAR_GRANULE),
    )
    per_cu = min(waves_per_simd * SIMDS_PER_CU // waves, _fitting(LDS_BYTES, lds, _LDS_GRANULE))
    return per_cu * COMPUTE_UNITS


def _fitting(capacity: int, demand: int, granule: int) -> int:
    return capacity // (max(1, -(-demand // granule)) * granule)
