"""The loops behind `numba_kernels`, in files named as in `torch_kernels`.

Arguments named `*_at` are addresses, and 0 stands for `None`. numba's cache notices a change only
in a loop's own file: after editing a function that other files call, delete `__pycache__`.
"""

from rlblocks.kernels.numba_loops import episodes, groups, placing, randomness, ranks, rows, sums
from rlblocks.kernels.pointers import Entries

episode_loops, group_loops, placing_loops = Entries(episodes), Entries(groups), Entries(placing)
random_loops, rank_loops = Entries(randomness), Entries(ranks)
row_loops, sum_loops = Entries(rows), Entries(sums)
