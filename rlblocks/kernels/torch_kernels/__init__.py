"""The specification of every kernel: plain torch, any device, fixed shapes, no host reads."""

# ruff: noqa: F401
from rlblocks.kernels.torch_kernels.blobs import pad_blobs, ready_blobs
from rlblocks.kernels.torch_kernels.checks import (
    are_integers,
    are_reals,
    copy_reals,
    count_rows,
    first_outside,
    is_finite,
    right_priorities,
    right_streams,
    right_weights,
    undrawable,
    vouch,
)
from rlblocks.kernels.torch_kernels.episodes import (
    episode_slots,
    file_steps,
    pick_steps,
    rank_runs,
    replace_rows,
)
from rlblocks.kernels.torch_kernels.evicting import number_rows, reservoir_slots, ring_slots
from rlblocks.kernels.torch_kernels.groups import (
    assign_groups,
    count_blocks,
    draw_in_groups,
    even_values,
    ordered_groups,
    regroup,
    split_by_age,
)
from rlblocks.kernels.torch_kernels.hashes import (
    count_twins,
    hash_rows,
    look_up,
    merge_alike,
    rehash,
)
from rlblocks.kernels.torch_kernels.links import held_ids, link, review
from rlblocks.kernels.torch_kernels.merging import place_merged
from rlblocks.kernels.torch_kernels.mixing import join_parts, join_rows
from rlblocks.kernels.torch_kernels.placing import (
    admit,
    last_writers,
    locate,
    stamp,
)
from rlblocks.kernels.torch_kernels.randomness import (
    arrival_random,
    random,
    random_slots,
    shuffled_slots,
)
from rlblocks.kernels.torch_kernels.ranks import fair_drops, lowest, place_by_rank, rank
from rlblocks.kernels.torch_kernels.rarity import evenly_spaced, rarity
from rlblocks.kernels.torch_kernels.rows import (
    combine,
    gather_rows,
    set_priorities,
    write_rows,
)
from rlblocks.kernels.torch_kernels.sets import (
    mark_held,
    mix_in,
    newest_in_ring,
    random_drawable,
    random_members,
    select,
    shuffled_members,
)
from rlblocks.kernels.torch_kernels.steps import keep_frames, mark_steps, remember_steps
from rlblocks.kernels.torch_kernels.sums import (
    draw,
    draw_slots,
    fan_out,
    ones,
    probabilities,
    repeat_highest,
    total,
    weigh,
)
from rlblocks.kernels.torch_kernels.tallies import count_recent, count_steps, weigh_by_steps
from rlblocks.kernels.torch_kernels.waiting import (
    closing_windows,
    keep_waiting,
    receive,
    spread_ids,
    waiting_window,
)
from rlblocks.kernels.torch_kernels.windows import (
    by_row,
    discount,
    discounted_sum,
    stacks,
    window,
)

NAME = "torch"
PACKS_ROWS = False


def _in_python(*arguments: object) -> object:
    return NotImplemented


add_steps = sample = update_items = _in_python
"""Whole calls. C++ has twins of these too, which leave to Python what they do not expect."""
KEEPS_LISTS = False  # for `HashChains` and `EpisodeOrder`
