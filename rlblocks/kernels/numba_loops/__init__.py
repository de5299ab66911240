"""The loops behind `numba_kernels`, in files named as in `torch_kernels`.

Arguments named `*_at` are addresses, and 0 stands for `None`. numba's cache notices a change only
in a loop's own file: after editing a function that other files call, delete `__pycache__`.
"""
