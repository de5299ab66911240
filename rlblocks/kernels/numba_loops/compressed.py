"""Reading compressed rows, by calls into the codec's own library."""

from rlblocks.kernels.numba_loops.pointers import call, call_decoder, compiled, copy, i8, i64, inner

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
    blocks = i64(blocks_at)
    for i in range(count):
        if i and blocks[i] == blocks[i - 1]:  # a stack repeats an episode's first frame
            copy(out_at + i * width, out_at + (i - 1) * width, width)
        else:
            decode_row(codec_at, blocks[i], width, out_at + i * width)
