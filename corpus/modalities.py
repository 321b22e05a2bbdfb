"""A joint word id space for several modalities: the text's ids come first, then the others'."""

from dataclasses import dataclass

import numpy as np

from topicmill.corpus.tokens import Documents
from topicmill.kernels.ragged import compute_offsets, concatenate_ranges


@dataclass(frozen=True)
class Modality:
    """A modality's weight and its range of `size` ids in the joint word id space."""

    name: str
    weight: float
    first_word_id: int
    size: int


def assign_modality_ranges(sizes: dict[str, int], weights: dict[str, float]) -> list[Modality]:
    """Assign consecutive word id ranges in the order of `sizes`. The default weight is 1."""
    offsets = compute_offsets(np.array(list(sizes.values()))).tolist()
    return [
        Modality(name, weights.get(name, 1.0), offset, size)
        for (name, size), offset in zip(sizes.items(), offsets, strict=False)
    ]


def join_modalities(modalities: list[Modality], parts: list[Documents]) -> Documents:
    """Merge each document's tokens from all modalities, and apply the modality weights.

    `parts[i]` holds the tokens of `modalities[i]`. All parts describe the same documents.
    """
    if len(parts) == 1 and modalities[0].weight == 1:
        return parts[0]
    starts = compute_offsets(np.sum([part.lengths for part in parts], axis=0))
    words = np.empty(starts[-1], np.uint32)
    weights = np.empty(starts[-1], np.float32)
    has_marks = any(part.marks is not None for part in parts)
    write_offsets = starts[:-1].copy()
    marks = np.zeros(starts[-1], np.uint32) if has_marks else None
    for modality, part in zip(modalities, parts, strict=True):
        token_indices = concatenate_ranges(write_offsets, part.lengths)
        words[token_indices] = part.words + modality.first_word_id
        weights[token_indices] = modality.weight * (1 if part.weights is None else part.weights)
        if marks is not None:
            marks[token_indices] = part.token_marks
        write_offsets += part.lengths
    return Documents(starts, words, weights, marks)
