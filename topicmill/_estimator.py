"""The base class of the estimators: parameter handling, input conversion, training, pickling."""

import filecmp
import inspect
import shutil
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from topicmill._errors import PARAMETER_NAMES, translate_errors
from topicmill.analysis.run_files import list_model_inputs
from topicmill.common.files import translate_write_errors, write_atomically
from topicmill.common.settings import Options, is_list_setting
from topicmill.corpus.outputs import check_output_path, choose_output_format
from topicmill.corpus.readers.file_settings import FILE_SETTINGS
from topicmill.corpus.readers.in_memory import InMemoryDocuments
from topicmill.corpus.readers.python_inputs import (
    MATRIX_INPUT_MESSAGE,
    TEXT_INPUT_MESSAGE,
    are_word_ids,
    convert_documents,
    convert_matrix,
    is_matrix,
)
from topicmill.corpus.readers.reader import Inputs
from topicmill.corpus.readers.text_batches import get_input_settings
from topicmill.corpus.settings import InputSettings
from topicmill.launch.config import read_config
from topicmill.launch.embedded import train_in_process, wait_at_barrier
from topicmill.launch.input_identity import has_same_content
from topicmill.launch.request import TrainRequest
from topicmill.launch.settings import PATH_SETTINGS, get_setting_fields
from topicmill.launch.storage.run_directory import RunDirectory
from topicmill.launch.storage.temporary import TemporaryDirectory
from topicmill.models.fasttext.lexicon import END_OF_SENTENCE
from topicmill.models.loading import load_model
from topicmill.models.model_file import MODEL_NAME

_SETTING_NAMES = {parameter: setting for setting, parameter in PARAMETER_NAMES.items()}


def _to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types. A grid search, for example, passes NumPy scalars."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return [f"{name}={weight}" for name, weight in value.items()]
    if isinstance(value, PathLike):
        return str(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    return list(value) if isinstance(value, tuple) else value


class _FitContext(NamedTuple):
    """The state of the last fit that `partial_fit` needs, independent of the working directory."""

    config: str | None = None  # the value of the parameter
    config_values: Options = {}  # noqa: RUF012 (never mutated)
    values: Options = {}  # noqa: RUF012
    run: str | None = None  # the value of the parameter
    run_directory: Path | None = None  # absolute


class Estimator(BaseEstimator):
    """The base estimator. Its subclasses in _constructors.py define `__init__`."""

    _model_names: ClassVar[tuple[str, ...]]  # the default first
    _defaults: ClassVar[dict[str, Any]]  # of the constructor's parameters
    _explicit_names: frozenset[str]  # of the parameters that the caller passed
    _context = _FitContext()
    _directory: TemporaryDirectory | None  # holds this estimator's private copy of the model file
    model_: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Record which arguments are passed; `__init__` cannot distinguish them from defaults."""
        estimator = super().__new__(cls)
        positional = list(inspect.signature(cls.__init__).parameters)[1 : 1 + len(args)]
        estimator._explicit_names = cls._select_explicit({*positional, *kwargs})
        return estimator

    @classmethod
    def _select_explicit(cls, names: set[str]) -> frozenset[str]:
        """A complete set comes from `get_params`, whose defaults must not override `config`."""
        return frozenset(() if names >= set(cls._get_param_names()) else names)

    def set_params(self, **params: Any) -> Self:
        """Set parameters, which then override `config` even if they equal their defaults.

        Parameters
        ----------
        **params
            New values of the constructor's parameters.

        Returns
        -------
        self
        """
        super().set_params(**params)
        self._explicit_names |= self._select_explicit(set(params))
        return self

    def __sklearn_clone__(self) -> Self:
        estimator = super().__sklearn_clone__()
        estimator._explicit_names = self._explicit_names
        return estimator

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_model_names" in vars(cls):  # not a user's subclass, which may have other defaults
            _, *parameters = inspect.signature(cls.__init__).parameters.values()
            cls._defaults = {parameter.name: parameter.default for parameter in parameters}

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        for name in self._defaults:
            setattr(self, name, arguments[name])

    def _get_arguments(self) -> Options:
        """Return the settings that were passed or differ from their defaults. None means unset."""
        fields, arguments = get_setting_fields(), {}
        for name, default in self._defaults.items():
            setting, value = _SETTING_NAMES.get(name, name), _to_json_value(getattr(self, name))
            if setting in fields and (name in self._explicit_names or value != default):
                is_item = isinstance(value, str) and is_list_setting(fields[setting])
                arguments[setting] = [value] if is_item else value
        return arguments

    def _merge_options(self, config_values: Options) -> Options:
        """Return the settings in `config_values`, overridden by the constructor's arguments."""
        merged = config_values | self._get_arguments()
        values = {name: value for name, value in merged.items() if value is not None}
        values = {"model": self._model_names[0]} | values
        if values["model"] not in self._model_names:
            expected = " or ".join(self._model_names)
            raise ValueError(f"{type(self).__name__} trains {expected}, not {values['model']}")
        return values

    def _convert_inputs(
        self, documents: Any, reset: bool, labels: list[list[str]] | None = None
    ) -> Inputs:
        if reset:
            for name in "n_features_in_", "feature_names_in_":
                self.__dict__.pop(name, None)
        if not is_matrix(documents):
            inputs = convert_documents(documents)
            if not isinstance(inputs, InMemoryDocuments):
                if labels is not None:
                    raise ValueError("y must be None if X is a path: labels are read from the file")
                return inputs
            if not reset:
                self._check_word_type(inputs)
            inputs.labels = labels
            return inputs
        if not reset and not hasattr(self, "n_features_in_"):
            return replace(convert_matrix(documents, self._has_word_ids()), labels=labels)
        counts = validate_data(
            self, documents, reset=reset, accept_sparse="csr", dtype=[np.float64, np.float32]
        )
        check_non_negative(counts, type(self).__name__)
        return InMemoryDocuments(sparse.csr_array(counts), self._column_names, labels)

    def _has_word_ids(self) -> bool:
        """A classifier's vocabulary also has the end-of-line token."""
        return are_word_ids(
            word for word in self.model_.vocabulary if word != END_OF_SENTENCE.get_string(0)
        )

    def _check_word_type(self, inputs: InMemoryDocuments) -> None:
        """Reject text for a model of an unnamed matrix, and word ids for a model of text."""
        if inputs.columns is not None:
            if are_word_ids(inputs.columns) and not self._has_word_ids():
                raise ValueError(MATRIX_INPUT_MESSAGE)
        elif not inputs.has_tokens and hasattr(self, "n_features_in_") and self._has_word_ids():
            raise ValueError(TEXT_INPUT_MESSAGE)

    @property
    def _column_names(self) -> list[str]:
        return list(map(str, getattr(self, "feature_names_in_", range(self.n_features_in_))))

    def _get_changed_values(self, values: Options) -> Options:
        """Omit the file settings that are unchanged since the last fit, which the model stores."""
        previous = self._context.values
        return {
            name: value
            for name, value in values.items()
            if name not in (*PATH_SETTINGS, "pretrained_vectors") or value != previous.get(name)
        }

    def _resolve_input_settings(self, inputs: Inputs) -> InputSettings:
        changed = self._get_changed_values(self._merge_options(self._context.config_values))
        overrides = {name: changed[name] for name in FILE_SETTINGS if name in changed}
        return get_input_settings(self.model_.training, inputs, overrides)

    @property
    def _model_file(self) -> Path:
        assert self._directory
        return self._directory.path / MODEL_NAME

    def _create_context(self, previous: _FitContext) -> _FitContext:
        """Resolve `config` and `run`, unless they are the same as in `previous`."""
        config, run = _to_json_value(self.config), _to_json_value(self.run) or None
        config_values = previous.config_values if config == previous.config else read_config(config)
        directory = previous.run_directory if run == previous.run else run and Path(run).absolute()
        return _FitContext(
            config, config_values, self._merge_options(config_values), run, directory
        )

    @translate_errors
    def _train(
        self,
        documents: Any,
        is_incremental: bool,
        labels: list[list[str]] | None = None,
        **defaults: Any,
    ) -> Self:
        initial_path = self._model_file if is_incremental and hasattr(self, "model_") else None
        context = self._create_context(self._context if initial_path else _FitContext())
        values = defaults | (
            self._get_changed_values(context.values) if initial_path else context.values
        )
        run = RunDirectory(context.run_directory or Path())
        # An update overwrites the run directory only if that still holds this estimator's model.
        is_same_run = bool(initial_path and context.run) and has_same_content(
            self._model_file, run.model
        )
        resume, overwrite = self.resume and not initial_path, self.overwrite or is_same_run
        previous_state = dict(vars(self))
        try:
            inputs = self._convert_inputs(documents, not initial_path, labels)
            request = TrainRequest(
                inputs, run, values, resume, overwrite, initial_model_path=initial_path
            )
            self._load_run_model(*train_in_process(request, not context.run, self.verbose))
        except BaseException:
            self.__dict__ = previous_state  # `n_features_in_` must describe the previous model
            raise
        self._context = context
        return self

    def _load_run_model(
        self, run_directory: Path, temporary_directory: TemporaryDirectory | None
    ) -> None:
        """Load a run's model. Other programs may change a run that is not temporary, so copy it."""
        path = run_directory / MODEL_NAME
        self._directory = temporary_directory or TemporaryDirectory()
        if not temporary_directory:
            with translate_write_errors(self._model_file):
                shutil.copyfile(path, self._model_file)
            wait_at_barrier()
        self.model_ = replace(load_model(self._model_file), path=path)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train a new model.

        Parameters
        ----------
        X : iterable, data frame, matrix or path-like
            The documents: strings, token lists, records, a data frame, a document-term count
            matrix, or paths of input files. It is read once.
        y : ignored

        Returns
        -------
        self
        """
        return self._train(X, False)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Continue training on more documents, which may contain new words.

        Parameters
        ----------
        X : iterable, data frame, matrix or path-like
            The documents, as in `fit`. Each call is a complete run, so pass large batches.
        y : ignored

        Returns
        -------
        self
        """
        return self._train(X, True)

    @translate_errors
    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the model to one file, which `topicmill.load` and the commands can open.

        Parameters
        ----------
        path : path-like
            The output file, in HDF5 format.
        overwrite : bool, default=False
            Replace the file if it exists.
        """
        check_is_fitted(self)
        # Another rank may have saved it already.
        is_same = Path(path).is_file() and filecmp.cmp(self._model_file, path, False)
        if is_same:
            return
        choose_output_format(Path(path), ["h5"])
        check_output_path(Path(path), list_model_inputs(self.model_.path), overwrite)
        with write_atomically(Path(path)) as temporary:
            shutil.copyfile(self._model_file, temporary)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "model_" in state:
            state |= {"model_": self._model_file.read_bytes(), "_directory": None}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" in state:
            self._directory = TemporaryDirectory()
            self._model_file.write_bytes(state["model_"])
            self.model_ = load_model(self._directory.path)
