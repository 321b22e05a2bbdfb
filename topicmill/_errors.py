"""Translation of the flags in error messages to Python arguments, at the API's boundary."""

import os
import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import ParamSpec, TypeVar

from topicmill.common.errors import TopicmillError
from topicmill.common.settings import get_value_type, list_choices
from topicmill.models.settings import SearchSettings

P = ParamSpec("P")
R = TypeVar("R")
PARAMETER_NAMES = {"topics": "n_topics"}  # the settings that estimators name differently
_NON_SETTING_ARGUMENTS = {
    "config": "config",
    "field": "fields",
    "from": "partial_fit",
    "overwrite": "overwrite=True",
    "resume": "resume=True",
}
_QUOTED = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?!\w)"""
_WORD_END = r"(?=[.,:;)]*(?:\s|$))"
_FLAG = rf"(?<![^\s(])--(?P<flag>[a-z][a-z0-9-]*){_WORD_END}"
_VALUE = rf"(?: (?!--)(?P<value>{_QUOTED}|\[(?:{_QUOTED}|[^\]])*\]|[\w+-][\w.,+-]*?){_WORD_END})?"
_LITERAL = re.compile(r"""['"\[].*|-?(?:[\d.]+(?:e[+-]?\d+)?|inf|nan)|None|True|False""")


def _find_leading_path(message: str) -> str:
    """Return the longest existing path that `message` starts with, or an empty string."""
    prefixes = [message[: match.start()] for match in re.finditer("[:,] ", message)]
    return next(filter(os.path.lexists, reversed(prefixes)), "")


def translate_flags(message: str, user_values: Iterable[object] = ()) -> str:
    """Return `message` with `min_df=3` for `--min-df 3`, and likewise for every known flag.

    Quoted text, a leading path, and the strings and paths in `user_values` stay unchanged.
    """
    from topicmill.launch.settings import get_setting_fields  # imports every model family

    fields = get_setting_fields() | SearchSettings.model_fields

    def translate_match(match: re.Match[str]) -> str:
        name, value = (match["flag"] or "").replace("-", "_"), match["value"]
        if name in _NON_SETTING_ARGUMENTS:
            argument = _NON_SETTING_ARGUMENTS[name]
        elif (field := fields.get(name.removeprefix("no_"))) is None:
            return match[0]
        elif value and _LITERAL.fullmatch(value):
            return f"{PARAMETER_NAMES.get(name, name)}={value}"
        elif get_value_type(field) is bool:
            argument = f"{name.removeprefix('no_')}={not name.startswith('no_')}"
        else:
            argument = PARAMETER_NAMES.get(name, name)
            # A word with a digit, such as 2G or utf-16, is a value and not part of the sentence.
            if value and (value in list_choices(field) or re.search(r"\d", value)):
                return f"{argument}={value!r}"
        return f"{argument} {value}" if value else argument

    texts = [str(value) for value in user_values if isinstance(value, str | os.PathLike)]
    texts = sorted([*texts, _find_leading_path(message)], key=len, reverse=True)
    protected = [re.escape(text) for text in texts if "--" in text]
    return re.sub(
        "|".join([*protected, _QUOTED, "`[^`]*`", _FLAG + _VALUE]),
        translate_match,
        message,
    )


def translate_errors(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function, so that its TopicmillError names arguments and not flags."""

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except TopicmillError as error:
            values = [*args, *kwargs.values()]
            if args and hasattr(args[0], "get_params"):
                values += args[0].get_params().values()
            values += [item for value in values if isinstance(value, list) for item in value]
            error.args = (translate_flags(str(error), values),)
            raise

    return call_function
