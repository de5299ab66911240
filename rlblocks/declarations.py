"""What a block may say about itself. docs/blocks.md explains each attribute."""

from typing import Any, Self

import attrs

from rlblocks.checks import setting, whole_number

NO_SLICES = "no slices"


@attrs.frozen(kw_only=True)
class Declarations:
    """They pick a default, or refuse a composition early. No row is right only because of one."""

    required_fields: tuple[str, ...] = attrs.field(default=(), converter=tuple)
    inner_blocks: tuple[Any, ...] = attrs.field(default=(), converter=tuple)
    # Of an assigner
    derived: bool = False
    # Of an eviction policy
    keeps_order: bool = False
    keep_newest: int = setting(whole_number, 0, default=0)
    segment: int = setting(whole_number, default=1)
    fills_room: bool = False
    # Of a sampler
    needs_newest: int = setting(whole_number, 0, default=0)
    slice_reader: Any = None
    # Of a reader
    before: int = setting(whole_number, 0, default=0)
    after: int = setting(whole_number, 0, default=0)
    returned_fields: tuple[str, ...] = attrs.field(default=(), converter=tuple)
    stacks_frames: bool = False
    reads_episode: bool = False
    slice_ends: str | None = NO_SLICES
    slice_stride: int = setting(whole_number, default=1)

    @classmethod
    def of(cls, block: Any, role: str = "any") -> Self:
        """Only those that mean something in its `role`, as a block may use the others' names."""
        names = ("required_fields", "inner_blocks", *_BY_ROLE[role])
        return cls(**{name: getattr(block, name) for name in names if hasattr(block, name)})


_BY_ROLE = {
    "any": (),
    "assigner": ("derived",),
    "eviction": ("keeps_order", "keep_newest", "segment", "fills_room"),
    "sampler": ("needs_newest", "slice_reader"),
    "reader": (
        *("before", "after", "returned_fields", "stacks_frames", "reads_episode"),
        *("slice_ends", "slice_stride"),
    ),
}
