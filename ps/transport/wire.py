"""The wire format: header integers and typed arrays, without pickling.

A message is a sequence of uint8 buffers. Each large array is sent from its own memory as one
buffer. The last buffer, the envelope, holds the header, the dtypes and shapes, the small arrays,
and the bytes of each large array that do not fill a unit.
"""

import math
from itertools import chain

import numpy as np

UNIT_BYTES = 64  # the unit of buffer sizes, with which MPI's 32-bit counts reach 128 GB
MIN_SEPARATE_BYTES = 1 << 18  # a smaller array costs less to copy than to send separately


def _pad_size(size: int) -> int:
    return -(-size // UNIT_BYTES) * UNIT_BYTES


def _get_separate_size(size: int) -> int:
    """Return how many of an array's `size` bytes are outside the envelope."""
    return size - size % UNIT_BYTES if size >= MIN_SEPARATE_BYTES else 0


def encode_message(header: list[int], arrays: list[np.ndarray], copy: bool) -> list[np.ndarray]:
    """Return a message's buffers. Unless `copy` is true, they may be views of `arrays`."""
    descriptors = ([ord(array.dtype.char), array.ndim, *array.shape] for array in arrays)
    metadata = [len(header), *header, len(arrays), *chain.from_iterable(descriptors)]
    buffers, parts = [], [np.array([len(metadata), *metadata], np.int64).view(np.uint8)]
    for array in arrays:
        data = array.ravel().view(np.uint8)
        if size := _get_separate_size(len(data)):
            buffers.append(data[:size].copy() if copy else data[:size])
        parts.append(data[size:])
    envelope, offset = np.empty(sum([_pad_size(len(part)) for part in parts]), np.uint8), 0
    for part in parts:
        envelope[offset : offset + len(part)] = part
        offset += _pad_size(len(part))
    return [*buffers, envelope]


def allocate_receive_buffer(unit_count: int) -> np.ndarray:
    """Return a buffer with one spare unit, in which `decode_message` completes a large array."""
    return np.empty((unit_count + 1) * UNIT_BYTES, np.uint8)


def decode_message(buffers: list[np.ndarray]) -> tuple[list[int], list[np.ndarray]]:
    """Return the header and the arrays, which are views of the receive buffers."""
    envelope, separate_buffers = buffers[-1], iter(buffers)
    integers = envelope.view(np.int64)
    metadata = iter(integers[1 : 1 + integers[0]].tolist())
    offset = _pad_size(8 * (1 + int(integers[0])))
    header, arrays = [next(metadata) for _ in range(next(metadata))], []
    for _ in range(next(metadata)):
        dtype = np.dtype(chr(next(metadata)))
        shape = [next(metadata) for _ in range(next(metadata))]
        size = math.prod(shape) * dtype.itemsize
        separate_size = _get_separate_size(size)
        data = part = envelope[offset : offset + size - separate_size]
        if separate_size:
            data = next(separate_buffers)[:size]
            data[separate_size:] = part
        arrays.append(data.view(dtype).reshape(shape))
        offset += _pad_size(len(part))
    return header, arrays
