"""Instantiating regularizers from their specs, and resolving their topics and modalities."""

import pkgutil
import re
import runpy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from pydantic import ValidationError

from topicmill.common.errors import TopicmillError
from topicmill.models.em.link_regularizers import LINK_REGULARIZERS, LinkRegularizer
from topicmill.models.em.regularizer_specs import RegularizerSpec
from topicmill.models.em.regularizers import LOCAL_REGULARIZERS, Regularizer

BUILT_IN_REGULARIZERS = LOCAL_REGULARIZERS | LINK_REGULARIZERS


@dataclass(frozen=True)
class BoundRegularizer:
    """A regularizer with the topics and modalities that it applies to."""

    name: str  # unique within a run
    regularizer: Regularizer
    topics: np.ndarray  # ascending indices
    modalities: list[str]  # empty if it applies only to Θ

    @property
    def columns(self) -> slice | np.ndarray:
        """`topics` as a slice if they are contiguous, so that indexing makes no copy."""
        first, last = self.topics[[0, -1]].tolist()
        return slice(first, last + 1) if last - first < len(self.topics) else self.topics

    @property
    def has_theta_term(self) -> bool:
        return type(self.regularizer).theta is not Regularizer.theta

    @property
    def is_relative(self) -> bool:
        """Whether the strength is a fraction of the tokens instead of a plain multiplier."""
        return not (self.regularizer.absolute or self.regularizer.in_tokens)


def _get_built_in_class(name: str) -> type[Regularizer]:
    if name.lower() not in BUILT_IN_REGULARIZERS:
        raise ValueError(f"unknown regularizer; the choices are {', '.join(BUILT_IN_REGULARIZERS)}")
    return BUILT_IN_REGULARIZERS[name.lower()]


def _resolve_topics(selection: str, topic_count: int, background_count: int) -> np.ndarray:
    """Return the topic indices that the value of a `topics` option selects."""
    subject_count = topic_count - background_count
    ranges = {
        "all": (0, topic_count),
        "subject": (0, subject_count),
        "background": (subject_count, topic_count),
    }
    is_selected = np.zeros(topic_count, bool)
    for item in selection.lower().split(","):
        if match := re.fullmatch(r"(\d+)(?:-(\d+))?", item):
            ranges[item] = int(match[1]), int(match[2] or match[1]) + 1
        start, stop = ranges.get(item, (0, 0))
        if not start < stop <= topic_count:
            raise ValueError(
                f"no such topics: {item!r}; the model has topics 0-{topic_count - 1}, of which"
                f" {background_count} are background topics and the others subject topics"
            )
        is_selected[start:stop] = True
    return np.flatnonzero(is_selected)


class RegularizerBinder:
    """Binds specs to the models of one corpus. It executes each custom regularizer file once."""

    def __init__(self, modalities: list[str], read_words: Callable[[str], list[str]]) -> None:
        self._modalities, self.get_words = modalities, cache(read_words)
        self._run_file = cache(runpy.run_path)

    def bind_specs(
        self, specs: list[RegularizerSpec], topic_count: int, background_count: int, pass_count: int
    ) -> list[BoundRegularizer]:
        """Raise TopicmillError for a spec that is invalid or would have no effect."""
        regularizers, name_counts = [], Counter[str]()
        for spec in specs:
            try:
                regularizer = self._create_regularizer(spec)
                topics = _resolve_topics(regularizer.topics, topic_count, background_count)
                if regularizer.start > (last := min(pass_count, regularizer.stop or pass_count)):
                    raise ValueError(f"start={regularizer.start} is after the last pass, {last}")
                modalities = self._resolve_modalities(regularizer)
                for modality in modalities:
                    regularizer.check(partial(self.get_words, modality), len(topics))
            except ValueError as error:
                raise TopicmillError(f"--regularizer {spec.format_text()!r}: {error}") from error
            name = spec.name.rpartition(":")[2].lower()
            name_counts[name] += 1
            unique_name = f"{name}-{name_counts[name]}" if name_counts[name] > 1 else name
            regularizers.append(BoundRegularizer(unique_name, regularizer, topics, modalities))
        return regularizers

    def _load_custom_class(self, name: str) -> type[Regularizer]:
        source, _, class_name = name.rpartition(":")
        try:
            is_file = source.endswith(".py")
            loaded = self._run_file(source)[class_name] if is_file else pkgutil.resolve_name(name)
        except (OSError, KeyError, ImportError, AttributeError) as error:
            raise ValueError(f"cannot load the class: {error!r}") from error
        if not (isinstance(loaded, type) and issubclass(loaded, Regularizer)):
            raise ValueError(f"{class_name} is not a subclass of topicmill.Regularizer")
        return loaded

    def _create_regularizer(self, spec: RegularizerSpec) -> Regularizer:
        get_class = self._load_custom_class if spec.is_custom else _get_built_in_class
        regularizer_class = get_class(spec.name)
        try:
            return regularizer_class.model_validate(spec.options)
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
            message = f"{'.'.join(map(str, error['loc']))}: {error['msg']}"
            if error["type"] == "extra_forbidden":
                message += f"; the options are {', '.join(regularizer_class.model_fields)}"
            raise ValueError(message) from None

    def _resolve_modalities(self, regularizer: Regularizer) -> list[str]:
        """Return the modalities whose Φ `regularizer` applies to."""
        overrides_phi = type(regularizer).phi is not Regularizer.phi
        if not (overrides_phi or isinstance(regularizer, LinkRegularizer)):
            if type(regularizer).theta is Regularizer.theta:
                raise ValueError("the class defines neither phi nor theta")
            if "modalities" in regularizer.model_fields_set:
                raise ValueError("modalities= does not apply to θ, which all modalities share")
            return []
        if regularizer.modalities == "all":
            return self._modalities
        names = regularizer.modalities.split(",")
        for name in names:
            if name not in self._modalities:
                raise ValueError(f"no modality {name!r} among {self._modalities}")
        return names
