from backends import storage_bytes

from .. import running
from ..cases import Op
from . import accumulation, tiles


def _chunk_frames(frames, draw):
    """At most about eight chunks."""
    least = len(frames) // 8 + 1
    return draw.pick([None, draw.integer(least, len(frames) + 1), draw.integer(least, 2 * least)])


def _send(arguments, device, draw):
    """The frames stay on the host. Pinned ones are uploaded without staging."""
    if device == "cuda" and draw.scale in ("small", "medium") and draw.seed.case % 3 == 1:
        frames = arguments["frames"]
        arguments["frames"] = running.in_storage(frames, storage_bytes(frames).pin_memory())
    return arguments, ["frames"]


def _send_and_name_device(arguments, device, draw):
    return _send(dict(arguments, device=device), device, draw)


def draw_means(draw):
    shape, pair = tiles.tiling(draw, has_time=True)
    frames = draw.frames(shape)
    return dict(frames=frames, **pair, chunk_frames=_chunk_frames(frames, draw), narrow=True)


def expect_means(chunk_frames, **arguments):
    return tiles.expect_means(**arguments)


def draw_accumulate(draw):
    frames = accumulation.stack(draw, [(1, 3), (4, 40), (4, 40), (41, 200)])
    total = accumulation.total_for(frames, draw)
    chunk_frames, overflow = _chunk_frames(frames, draw), accumulation.overflow_for(total, frames)
    return dict(total=total, frames=frames, chunk_frames=chunk_frames, overflow=overflow)


def expect_accumulate(total, frames, **_):
    (expected,) = accumulation.expect_accumulate(total, frames)
    if total.is_floating_point():  # each chunk rounds it, in float64
        return [expected._replace(error=accumulation.sum_error(total, frames), same_bits=False)]
    return [expected]


OPS = [
    Op(
        "chunked_tile_means",
        draw_means,
        expect_means,
        small_groups=24,
        medium_groups=1,
        footprint=tiles.footprint,
        send=_send_and_name_device,
    ),
    Op(
        "chunked_accumulate_",
        draw_accumulate,
        expect_accumulate,
        target="total",
        small_groups=12,
        medium_groups=1,
        send=_send,
    ),
]
