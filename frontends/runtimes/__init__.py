"""Running a network: ONNX Runtime and Numba on a CPU, torch on a GPU."""
