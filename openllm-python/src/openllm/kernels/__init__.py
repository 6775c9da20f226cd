"""CPU kernels, compiled for the host by Numba. They import nothing of ours from outside this package."""
