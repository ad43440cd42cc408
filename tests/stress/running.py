"""Runs a case on a device, on tensors that lie just as the drawn ones do."""

import torch
from backends import storage_bytes

import torchframes

from .layouts import bits, view_of

PIECE = 2**25  # elements that are copied or compared at a time


def pieces(*tensors):
    """The bits of tensors of one shape, in matching parts that need little memory."""
    if tensors[0].numel() <= PIECE:
        yield [bits(tensor) for tensor in tensors]
        return
    dim = next(dim for dim, size in enumerate(tensors[0].shape) if size > 1)
    for halves in zip(*(tensor.chunk(2, dim) for tensor in tensors), strict=True):
        yield from pieces(*halves)


def same_bits(first, second):
    return all((a.cpu().numpy() == b.cpu().numpy()).all() for a, b in pieces(first, second))


def in_storage(tensor, storage):
    return view_of(storage, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())


def run(case, device):
    """The results, on the device. An op that writes an argument is given a copy."""
    arguments, on_host = case.op.send(dict(case.arguments), device, case.draw)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and name not in on_host:
            storage = storage_bytes(value).to(device, copy=name == case.target)
            arguments[name] = in_storage(value, storage)
    results = getattr(torchframes, case.op.function)(**arguments)
    if case.target:
        assert results is arguments[case.target], "it did not return its target"
        return [results]
    results = list(results) if isinstance(results, tuple) else [results]
    assert all(result.is_contiguous() for result in results), "a result is not contiguous"
    return results


def wrote_around(written, original):
    """Whether other bytes of the storage have changed. This puts the old values back."""
    for new, old in pieces(written, original):
        new.copy_(old)
    return not same_bits(storage_bytes(written), storage_bytes(original))
