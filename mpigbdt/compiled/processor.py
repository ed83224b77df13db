"""The processor that kernels are compiled for: the host's, unless Numba's settings name another."""

import llvmlite.binding as llvm
import numba

CPU_NAME: str = numba.config.CPU_NAME or llvm.get_host_cpu_name()
CPU_FEATURES: str = numba.config.CPU_FEATURES
if CPU_FEATURES is None:
    CPU_FEATURES = llvm.get_host_cpu_features().flatten() if numba.config.ENABLE_AVX else "-avx"
HAS_VECTOR_INT64_CONVERSION = "+avx512dq" in CPU_FEATURES  # It converts to and from float64.
