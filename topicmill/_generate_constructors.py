"""`python -m topicmill._generate_constructors` writes _constructors.py from the settings."""

import json
import textwrap
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic.fields import FieldInfo

from topicmill._errors import PARAMETER_NAMES, translate_flags
from topicmill.common.settings import get_value_type, is_list_setting, list_choices
from topicmill.launch.settings import WEIGHT_SETTINGS, get_setting_fields, list_unsupported_settings

OUTPUT_PATH = Path(__file__).with_name("_constructors.py")
MODEL_NAMES = {  # by estimator, the default first
    "LDA": ("lda",),
    "ARTM": ("artm", "plsa", "lda-map", "lda-vb"),
    "FastText": ("skipgram", "cbow"),
    "FastTextClassifier": ("classifier",),
}
_HEADER = '''"""The estimators' constructors. Do not edit: `make docs` generates this file."""

from collections.abc import Collection, Mapping, Sequence
from os import PathLike
from typing import Literal

from topicmill._estimator import Estimator

# fmt: off'''
_PATH = "str | PathLike[str]"
_ANNOTATIONS = {  # of the settings for which Python accepts more types than a config file
    "topics": "int | str | Sequence[int]",
    "stop_words": f"{_PATH} | Collection[str] | None",
    **dict.fromkeys(("vocabulary", "pretrained_vectors", "scratch"), f"{_PATH} | None"),
    **dict.fromkeys(WEIGHT_SETTINGS, "str | Sequence[str] | Mapping[str, float] | None"),
}


class Parameter(NamedTuple):
    name: str
    annotation: str
    default: Any
    description: str


_RUN_PARAMETERS = [
    Parameter("config", f"{_PATH} | None", None, "A TOML file or preset. Arguments override it."),
    Parameter("run", f"{_PATH} | None", None, "The run directory. By default a temporary one."),
    Parameter("resume", "bool", False, "Resume from the last snapshot in `run`, if there is one."),
    Parameter("overwrite", "bool", False, "Replace the existing run in `run`."),
    Parameter("verbose", "bool", False, "Print progress to standard error instead of logging it."),
]


def _format_value(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _format_choices(choices: tuple[str, ...]) -> str:
    return f"Literal[{', '.join(map(_format_value, choices))}]"


def _create_parameter(name: str, field: FieldInfo) -> Parameter:
    description = translate_flags(field.description or "")
    if is_list_setting(field):
        annotation = "str | Sequence[str] | None"
        description = description.replace("May be repeated.", "May be a list.")
    else:
        choices, value_type = list_choices(field), get_value_type(field)
        annotation = _ANNOTATIONS.get(name) or value_type.__name__
        annotation = _format_choices(choices) if choices else annotation
        annotation += " | None" * (type(None) in get_args(field.annotation))
    default = None if field.default == [] else field.default
    annotation = _ANNOTATIONS.get(name, annotation)
    return Parameter(PARAMETER_NAMES.get(name, name), annotation, default, description)


def _list_parameters(model_names: tuple[str, ...]) -> list[Parameter]:
    excluded = {"model"} | set.intersection(*map(list_unsupported_settings, model_names))
    fields = get_setting_fields()
    parameters = [_create_parameter(name, fields[name]) for name in fields if name not in excluded]
    if len(model_names) > 1:
        choices = _format_choices(model_names)
        parameters.insert(0, Parameter("model", choices, model_names[0], "The model to train."))
    return sorted(parameters + _RUN_PARAMETERS, key=lambda item: item.name != "n_topics")


def _wrap_text(text: str, indent: int, continuation_indent: int = 12) -> str:
    first, subsequent = " " * indent, " " * continuation_indent
    return textwrap.fill(text, 100, initial_indent=first, subsequent_indent=subsequent)


def _format_class(estimator_name: str, model_names: tuple[str, ...]) -> str:
    parameters = _list_parameters(model_names)
    signature, documentation = [], []
    for name, annotation, default, description in parameters:
        signature.append(_wrap_text(f"{name}: {annotation} = {_format_value(default)},", 8))
        type_line = f"{name} : {annotation}, default={_format_value(default)}"
        documentation += [_wrap_text(type_line, 8), _wrap_text(description, 12)]
    signature.insert(int(parameters[0].name == "n_topics"), "        *,")
    lines = [
        f"class {estimator_name}Constructor(Estimator):",
        "    _model_names = " + repr(model_names).replace("'", '"'),
        "\n    def __init__(\n        self,",
        *signature,
        "    ) -> None:",
        '        """Store the parameters, which `fit` validates.\n',
        "        Parameters\n        ----------",
        *documentation,
        '        """\n        self._store_parameters(locals())',
    ]
    return "\n".join(lines)


def format_constructors() -> str:
    """Return the source of _constructors.py."""
    return "\n\n\n".join([_HEADER, *map(_format_class, MODEL_NAMES, MODEL_NAMES.values())]) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(format_constructors(), encoding="utf-8")
