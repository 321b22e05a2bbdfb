"""Conversion of documents to the inputs of the E-step, for both training and inference."""

from collections.abc import Iterable, Iterator

import numpy as np

from topicmill.corpus.modalities import Modality
from topicmill.corpus.tokens import Documents
from topicmill.kernels.em.bags import make_bags, make_edges
from topicmill.kernels.em.e_step import Bags
from topicmill.kernels.em.edges import Edges


def make_e_step_inputs(
    documents: Documents,
    batches: Iterable[np.ndarray],
    modalities: list[Modality],
    has_edges: bool,
    uses_word_order: bool,
) -> Iterator[tuple[Bags, Edges | None]]:
    """Yield the bags of words and the hyperedges of each array of document indices in `batches`.

    Transactions become edges. If `uses_word_order` is true, so does every token of the text.
    """
    word_count, text_size = modalities[-1].first_word_id + modalities[-1].size, modalities[0].size
    unlinked, linked = documents, None
    if has_edges:
        is_linked = (documents.token_marks > 0) | (documents.words < text_size * uses_word_order)
        unlinked, linked = documents.filter_tokens(~is_linked), documents.filter_tokens(is_linked)
    for indices in batches:
        bags = make_bags(unlinked, indices, word_count)
        yield bags, make_edges(linked, indices, text_size) if linked else None
