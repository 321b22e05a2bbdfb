"""Descriptions of a model's topics, as JSON-compatible records and as text."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from topicmill.corpus.settings import TEXT
from topicmill.models.base import TopicModel
from topicmill.models.matrices import normalize_sums

MIN_DISPLAYED_LINK_WEIGHT = 0.1


def _describe_level(model: TopicModel, top: int) -> list[dict[str, Any]]:
    proportions = model.topic_sizes / model.topic_sizes.sum()
    subject_count = model.n_topics - model.n_background
    tokens = {
        name: [
            [encoder.words[w] for w in row if w >= 0] for row in model.top_words(top, name).tolist()
        ]
        for name, encoder in model.encoders.items()
    }
    words = tokens.pop(TEXT)
    return [
        {"topic": topic, "share": float(proportions[topic]), "words": words[topic]}
        | ({"background": topic >= subject_count} if model.n_background else {})
        | ({"modalities": {name: rows[topic] for name, rows in tokens.items()}} if tokens else {})
        for topic in range(model.n_topics)
    ]


def get_topic_parents(model: TopicModel) -> list[list[dict[str, Any]]]:
    """Return each topic's parents with their link weights, in descending order of weight."""
    return [
        [
            {"topic": int(parent), "share": float(weights[parent])}
            for parent in np.argsort(-weights)[: np.count_nonzero(weights)]
        ]
        for weights in normalize_sums(model.links, 0).T
    ]


def describe_topics(model: TopicModel, top: int) -> list[dict[str, Any]]:
    if len(model.levels) == 1:
        return _describe_level(model, top)
    return [
        {"level": level_number} | topic | {"parents": parents}
        for level_number, level in enumerate(model.levels, 1)
        for topic, parents in zip(
            _describe_level(level, top), get_topic_parents(level), strict=True
        )
    ]


def escape_control_characters(word: str) -> str:
    """Escape the control characters of a pretokenized word, which a terminal would interpret."""
    return word if word.isprintable() else repr(word)[1:-1]


def _format_topic(topic: dict[str, Any], name: str, note: str = "") -> Iterator[str]:
    words = ["(background)"] * topic.get("background", 0) + topic["words"]
    yield f"{name} {topic['share']:6.1%}  {escape_control_characters(' '.join(words))}{note}"
    for modality, tokens in topic.get("modalities", {}).items():
        yield " " * (len(name) + 9) + escape_control_characters(f"{modality}: {', '.join(tokens)}")


def _format_tree(topics: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the lines of a tree. A topic is under its main parent and lists the others."""
    children = defaultdict(list)
    for topic in topics:
        main_parent = topic["parents"][0]["topic"] if topic["parents"] else None
        children[None if main_parent is None else (topic["level"] - 1, main_parent)].append(topic)

    def format_subtree(topic: dict[str, Any]) -> Iterator[str]:
        level = topic["level"]
        other_parents = [p for p in topic["parents"][1:] if p["share"] >= MIN_DISPLAYED_LINK_WEIGHT]
        note = ", ".join(f"{level - 1}.{p['topic']} {p['share']:.0%}" for p in other_parents)
        name = f"{'    ' * (level - 1)}{level}.{topic['topic']:<4}"
        yield from _format_topic(topic, name, note and f"  (also under {note})")
        for child in children[level, topic["topic"]]:
            yield from format_subtree(child)

    return (line for root in children[None] for line in format_subtree(root))


def format_topics(topics: list[dict[str, Any]]) -> str:
    if "level" in topics[0]:
        return "\n".join(["topic   share  words", *_format_tree(topics)])
    lines = (line for topic in topics for line in _format_topic(topic, f"{topic['topic']:>5}"))
    return "\n".join(["topic  share  words", *lines])
