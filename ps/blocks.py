"""Row blocks, the payloads of pulls and pushes: dense or ragged rows of one table."""

import numpy as np

from topicmill.kernels.count_rows import SparseRows
from topicmill.kernels.float_rows import FloatRows
from topicmill.kernels.ragged import compute_offsets

RowBlock = np.ndarray | FloatRows | SparseRows
_BLOCK_TYPES = (np.ndarray, FloatRows, SparseRows)  # a block's type tag is an index into this
_DENSE_TAG = 0


def block_to_arrays(block: RowBlock) -> list[np.ndarray]:
    """Return the block's arrays without copying them."""
    return [block] if isinstance(block, np.ndarray) else list(block)


def encode_block(block: RowBlock) -> tuple[int, list[np.ndarray]]:
    """Return the block's type tag and its arrays, without copying them."""
    if isinstance(block, np.ndarray):
        return _DENSE_TAG, [block]
    return _BLOCK_TYPES.index(type(block)), list(block)


def decode_block(type_tag: int, arrays: list[np.ndarray]) -> RowBlock:
    """Invert `encode_block`. The block references `arrays`."""
    return arrays[0] if type_tag == _DENSE_TAG else _BLOCK_TYPES[type_tag](*arrays)  # type: ignore[arg-type]


def copy_block(block: RowBlock) -> RowBlock:
    """Return a block that shares no memory with `block`."""
    if isinstance(block, np.ndarray):
        return block.copy()
    return type(block)(*[array.copy() for array in block])


def slice_block(block: RowBlock, start: int, stop: int) -> RowBlock:
    """Return rows `start` to `stop - 1`. Their entries are views of `block`."""
    if isinstance(block, np.ndarray):
        return block[start:stop]
    offsets = block.starts[start : stop + 1]
    fields = [field[offsets[0] : offsets[-1]] for field in block[1:]]
    return type(block)(offsets - offsets[0], *fields)


def concatenate_blocks(blocks: list[RowBlock]) -> RowBlock:
    """Concatenate the rows of blocks of one type. A single block is returned without a copy."""
    if len(blocks) == 1:
        return blocks[0]
    if isinstance(blocks[0], np.ndarray):
        return np.concatenate(blocks)
    block_offsets, *fields = zip(*blocks, strict=True)
    row_sizes = np.concatenate([np.diff(offsets) for offsets in block_offsets])
    return type(blocks[0])(compute_offsets(row_sizes), *map(np.concatenate, fields))
