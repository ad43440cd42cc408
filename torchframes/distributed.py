"""Split a source among the ranks of `torch.distributed`, and put their results together.

Every rank of the group must make the same calls. Without a process group there is one rank.
"""

from .workflows.collectives import gather, merge, shard

__all__ = ["gather", "merge", "shard"]
