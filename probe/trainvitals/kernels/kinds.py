"""The element types of the CPU kernel. They stand apart from it, since importing it loads Numba."""

FLOAT32, BFLOAT16, FLOAT16, FLOAT64 = range(4)
