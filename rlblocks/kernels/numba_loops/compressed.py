"""Reading compressed rows, by calls into the codec's own library."""

from rlblocks.kernels.numba_loops.pointers import (
    call,
    call_decoder,
    compiled,
    copy,
    i8,
    i64,
    inner,
    prefetch,
)

SIZE_OF, BYTES_OF, DECODER, NONE = range(4)
"""What `codec_at` points to: the addresses of three C functions, and of `None`."""


@inner
def decode_row(codec_at: int, block: int, width: int, out_at: int) -> None:
    """`block` is the address of a bytes object, or of `None`."""
    codec = i64(codec_at)
    if block == codec[NONE]:
        for i in range(width):
            i8(out_at)[i] = 0
        return
    size, bytes_at = call(codec[SIZE_OF], block), call(codec[BYTES_OF], block)
    if size == width:
        copy(out_at, bytes_at, width)
    else:
        call_decoder(codec[DECODER], bytes_at, out_at, size, width)


@compiled
def decode(codec_at: int, blocks_at: int, count: int, width: int, out_at: int) -> None:
    for i in range(count):
        decode_row(codec_at, i64(blocks_at)[i], width, out_at + i * width)


@compiled
def decode_frames(codec_at: int, moves_at: int, count: int, width: int) -> None:
    """As `copy_frames`, where a source holds the address of a block."""
    moves = i64(moves_at)
    for at in range(0, 3 * count, 3):
        if at + 6 < 3 * count:
            prefetch(moves[at + 6])
            for line in range(0, 1024, 64):
                prefetch(i64(moves[at + 3])[0] + line)
        if at and moves[at] == moves[at - 3]:  # a stack repeats an episode's first frame
            copy(moves[at + 1], moves[at - 2], width)
        else:
            decode_row(codec_at, i64(moves[at])[0], width, moves[at + 1])
        if moves[at + 2]:
            copy(moves[at + 2], moves[at + 1], width)
