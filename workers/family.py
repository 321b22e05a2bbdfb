"""The interface between a model family and the rest of topicmill.

The command line imports every family to list its settings, so a family's module must import
neither numba nor h5py at the top level.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from topicmill.common.errors import TopicmillError
from topicmill.common.settings import Options
from topicmill.models.settings import ModelSettings

if TYPE_CHECKING:
    from topicmill.corpus.packed.corpus import PackedCorpus
    from topicmill.corpus.settings import InputSettings
    from topicmill.models.initial_model import InitialModel
    from topicmill.workers.base import PreparedJob, TrainingTask
    from topicmill.workers.search_space import SearchSpace


class CorpusView(NamedTuple):
    """The corpus as a family trains on it."""

    corpus: "PackedCorpus"
    notes: tuple[str, ...] = ()  # lines to add to the corpus summary
    retains_initial_model: bool = True  # whether the new model keeps the earlier batches


class ModelFamily(ABC):
    """A group of models that share a settings class and a training algorithm.

    A subclass sets the three class attributes and implements `prepare_job`. The defaults of the
    other methods describe a family without incremental training or tuning.
    """

    model_names: ClassVar[tuple[str, ...]]  # its values of `--model`
    settings_class: ClassVar[type[ModelSettings]]
    description: ClassVar[str]  # a sentence for the help text of `--model`

    @abstractmethod
    def prepare_job(self, task: "TrainingTask") -> "PreparedJob":
        """Validate `task` and do the work that is independent of the layout, once on each rank."""

    def list_supported_settings(self, model_name: str) -> set[str]:
        """Return the fields of `settings_class`, and the `OPT_IN` settings, that apply."""
        return set(self.settings_class.model_fields)

    def infer_model_name(self, options: Options, corpus: "PackedCorpus | None") -> str | None:
        """Return the model that `options` or the packed `corpus` imply, if it is this family's."""
        return None

    def get_input_defaults(self, model_name: str) -> Options:
        """Return the input and text settings whose defaults differ for this model."""
        return {}

    def check_options(self, model_name: str, options: Options) -> None:  # noqa: B027
        """Raise TopicmillError if the model does not support a value in `options`."""

    def check_stored_options(self, options: Options, given: Options) -> None:  # noqa: B027
        """Raise TopicmillError if one of `options` is unsafe unless it is among those `given`."""

    def inherit_options(self, initial_model: "InitialModel", options: Options) -> Options:
        """Return `options`, with `model` and the model settings that `--from` inherits."""
        raise TopicmillError(f"--from does not apply to --model {options['model']}")

    def filter_resumed_options(
        self, initial_model: "InitialModel", stored: Options, options: Options
    ) -> Options:
        """Return `options` as `inherit_options` changed them when the `stored` run began."""
        return options

    def create_corpus_view(self, task: "TrainingTask") -> CorpusView:
        """Check the corpus of `task`, and align it with the initial model. Runs on rank 0."""
        return CorpusView(task.corpus)

    def list_objectives(self, model_name: str) -> tuple[str, ...]:
        """Return the objectives that `tune` can optimize, the default first."""
        return ()

    def get_objective_options(self, objective: str, input_settings: "InputSettings") -> Options:
        """Return the options that trials need so that `objective` can be measured."""
        return {}

    def get_search_space(self, options: Options, task: "TrainingTask") -> "SearchSpace":
        """Return what `tune` may vary, given the user's `options` and the default trial's task."""
        raise NotImplementedError
