"""The backend that runs on the native SIMD kernels."""
