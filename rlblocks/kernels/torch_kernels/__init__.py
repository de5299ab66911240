"""The specification of every kernel: plain torch, any device, fixed shapes, no host reads."""

# ruff: noqa: F401
from rlblocks.kernels.torch_kernels.checks import (
    copy_reals,
    first_bad_draw,
    first_outside,
    trust,
    undrawable,
    vouch,
)
from rlblocks.kernels.torch_kernels.groups import advance, assign_groups, regroup
from rlblocks.kernels.torch_kernels.hashes import hash_factors, hash_rows, hashes_in_place
from rlblocks.kernels.torch_kernels.links import (
    compare_frames,
    insert_fillers,
    link,
    number_steps,
    remember_steps,
    review,
    step_ids,
)
from rlblocks.kernels.torch_kernels.placing import (
    admit,
    last_writers,
    locate,
    number_rows,
    reservoir_slots,
    ring_slots,
    stamp,
)
from rlblocks.kernels.torch_kernels.randomness import (
    arrival_random,
    random,
    random_slots,
    shuffled_slots,
)
from rlblocks.kernels.torch_kernels.ranks import fair_drops, lowest, place_by_rank, rank
from rlblocks.kernels.torch_kernels.rarity import evenly_spaced, rarity, rarity_given_twins
from rlblocks.kernels.torch_kernels.rows import (
    combine,
    gather_rows,
    parse_rows,
    set_priorities,
    write_rows,
)
from rlblocks.kernels.torch_kernels.sets import (
    combine_alike,
    look_up,
    mark_flagged,
    mark_held,
    merge_alike,
    mix_in,
    new_chains,
    newest_in_ring,
    random_drawable,
    random_members,
    rehash,
    select,
    set_members,
    shuffled_members,
    total,
)
from rlblocks.kernels.torch_kernels.sums import (
    draw,
    fan_out,
    find,
    importance,
    ones,
    probabilities,
    repeat_highest,
    spread,
    weigh,
)
from rlblocks.kernels.torch_kernels.waiting import (
    closing_windows,
    keep_waiting,
    spread_ids,
    waiting_window,
)
from rlblocks.kernels.torch_kernels.windows import (
    by_row,
    discount,
    discounted_sum,
    pick_steps,
    rank_runs,
    stacks,
    window,
)

NAME = "torch"
PACKS_ROWS = False
