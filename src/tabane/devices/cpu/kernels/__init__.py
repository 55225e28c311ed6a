"""The CPU's kernels. Each module has the code, in the vector language, and the function that makes its Launch."""
