"""The back end for NVIDIA's GPUs: kernels become PTX, and a step becomes one CUDA graph."""
