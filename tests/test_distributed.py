"""Real processes on gloo, and one on NCCL."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from processes import environment

import torchframes
from torchframes import FrameAccumulator, distributed, open_frames

FRAMES = np.random.default_rng(0).integers(0, 65536, (7, 6, 10), dtype="u2")


def check_job(path, device):
    for count in 7, 1:  # uneven shards, then empty ones
        frames, part = FRAMES[:count], distributed.shard(open_frames(path, stop=count))
        merged = distributed.merge(FrameAccumulator(device=device).extend(part))
        np.testing.assert_array_equal(merged.sum().cpu(), frames.sum(0, dtype="i8"))
        np.testing.assert_array_equal(merged.max().cpu(), frames.max(0))
        assert torch.equal(merged.std(), FrameAccumulator(device=device).extend(frames).std())
        means = torchframes.chunked_tile_means(part, 1, device=device) if len(part) else None
        expected = frames.mean((1, 2), keepdims=True).astype("f4")
        np.testing.assert_array_equal(distributed.gather(means), expected)
    for source in FRAMES, list(FRAMES), torch.utils.data.ConcatDataset([FRAMES]):
        own = torch.from_numpy(np.stack(list(distributed.shard(source)))).to(device)
        np.testing.assert_array_equal(distributed.gather(own.mT), FRAMES.swapaxes(1, 2))
    assert distributed.gather(None) is None


def run_rank(folder, backend, rank, ranks, dies):
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    distributed._PIECE_BYTES = 500
    if dies:
        dist.barrier()
        return rank == 1 or distributed.merge(FrameAccumulator(device="cpu").extend(FRAMES))
    check_job(f"{folder}/a.npy", "cuda" if backend == "nccl" else "cpu")
    found = distributed.gather(torch.full((rank, 2), rank), dst=ranks - 1)
    expected = [[r, r] for r in range(ranks) for _ in range(r)]
    assert found.tolist() == expected if rank == ranks - 1 else found is None
    if ranks == 3:
        with pytest.raises(ValueError, match="differ in nothing else"):
            distributed.gather(torch.ones(1, rank))
        with pytest.raises(ValueError, match="a pipe cannot be shared"):
            distributed.shard(open_frames(io.BytesIO(), shape=(2, 2)))
        group = dist.new_group([1, 2])
        if rank:
            own = distributed.shard(torch.arange(5), group)
            assert distributed.gather(own, group).tolist() == list(range(5))
    return dist.destroy_process_group()


def launch(folder, backend, ranks, dies=False):
    np.save(folder / "a.npy", FRAMES)
    calls = (f"run_rank({str(folder)!r}, {backend!r}, {r}, {ranks}, {dies})" for r in range(ranks))
    loopback = environment(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    code = "import os; from test_distributed import run_rank; {} and os._exit(9)"
    options = {"env": loopback, "stderr": subprocess.PIPE, "text": True}
    jobs = [subprocess.Popen([sys.executable, "-c", code.format(c)], **options) for c in calls]
    try:
        return [(job.communicate(timeout=600)[1], job.returncode) for job in jobs]
    finally:
        for job in jobs:
            job.kill()


@pytest.mark.parametrize(
    ("backend", "ranks"),
    [
        ("gloo", 2),
        pytest.param("gloo", 3, marks=pytest.mark.slow),
        pytest.param("nccl", 1, marks=pytest.mark.cuda),
    ],
)
def test_ranks_give_what_one_process_does(tmp_path, backend, ranks):
    for errors, status in launch(tmp_path, backend, ranks):
        assert status == 0, errors


@pytest.mark.slow
def test_a_rank_that_dies_fails_the_others(tmp_path):
    (errors, status), _ = launch(tmp_path, "gloo", 2, dies=True)
    assert (status, "Connection" in errors) == (1, True)


def test_without_a_process_group(tmp_path):
    np.save(tmp_path / "a.npy", FRAMES)
    check_job(tmp_path / "a.npy", "cpu")
    with pytest.raises(TypeError, match="sequence of frames, got list_iterator"):
        distributed.shard(iter([]))
    with pytest.raises(ValueError, match="rank below 1"):
        distributed.gather(None, dst=1)
    with pytest.raises(TypeError, match="must be a FrameAccumulator"):
        distributed.merge({})
