"""Command-line options and their reference page, generated from the settings classes."""

from collections.abc import Callable, Collection
from typing import Any

import click
from pydantic.fields import FieldInfo

from topicmill.common.settings import (
    Settings,
    format_flag,
    get_dynamic_choices,
    get_value_type,
    is_list_setting,
    list_choices,
)


def _list_declared_fields(group: type[Settings]) -> list[tuple[str, FieldInfo]]:
    """Return the fields of `group`, except those that it inherits from another group."""
    return [item for item in group.model_fields.items() if item[0] in group.__annotations__]


def _format_help(field: FieldInfo) -> str:
    shows_default = field.default not in (None, []) and get_value_type(field) is not bool
    choices = get_dynamic_choices(field)
    description = choices.describe() if choices else field.description
    return f"{description} Default: {field.default}." if shows_default else f"{description}"


def _format_flags(name: str, field: FieldInfo) -> str:
    flag = format_flag(name)
    return f"{flag}/{format_flag('no_' + name)}" if field.default is True else flag


def _parse_integer_or_list(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def add_settings_options(
    *groups: type[Settings], exclude: Collection[str] = (), only: Collection[str] = ()
) -> Callable[[Any], Any]:
    """Return a decorator that adds an option per setting. An omitted option's value is None."""

    def add_options(command: Any) -> Any:
        fields = [
            item
            for group in groups
            for item in _list_declared_fields(group)
            if item[0] not in exclude
        ]
        for name, field in reversed([item for item in fields if not only or item[0] in only]):
            value_type = get_value_type(field)
            if choices := list_choices(field):
                value_type = click.Choice(choices, case_sensitive=False)
            attributes: Any = {"is_flag": True} if value_type is bool else {"type": value_type}
            if value_type == int | str:
                attributes = {"type": _parse_integer_or_list, "metavar": "N[,N...]"}
            if is_list_setting(field):
                attributes = {
                    "multiple": True,
                    "callback": lambda _, __, items: list(items) or None,
                }
            if name == "stop_words":
                attributes = {
                    "multiple": True,
                    "callback": lambda _, __, items: ",".join(items) or None,
                }
            option = click.option(
                _format_flags(name, field),
                name,
                default=None,
                help=_format_help(field),
                **attributes,
            )
            command = option(command)
        return command

    return add_options


def format_settings_reference() -> str:
    """Return the text of docs/settings.md."""
    # Only the training commands import these at start-up.
    from topicmill.launch.cluster.slurm import SlurmSettings
    from topicmill.launch.config import list_presets
    from topicmill.launch.settings import TuneSettings, list_setting_groups
    from topicmill.models.fasttext.settings import QuantizeSettings
    from topicmill.models.settings import SearchSettings, SegmentSettings

    lines = [
        "# Settings",
        "",
        "Each setting is a flag of `topicmill train` and a key in a `--config` file: `--min-df 3`",
        "is `min_df = 3`. Flags override the file. `--config` also accepts a preset in `configs/`",
        f"({', '.join(list_presets())}).",
        "`pack` accepts the input and vocabulary settings, and the commands that apply a model",
        "accept the input settings. `make docs` generates this page from the source.",
    ]
    command_groups = SlurmSettings, TuneSettings, SearchSettings, SegmentSettings, QuantizeSettings
    groups: list[type[Settings]] = [*list_setting_groups(), *command_groups]
    for group in groups:
        lines += ["", f"## {group.__doc__}", "", "| Flag | Meaning |", "|---|---|"]
        for name, field in _list_declared_fields(group):
            choices = f" {', '.join(list_choices(field))}".rstrip()
            lines.append(f"| `{_format_flags(name, field)}`{choices} | {_format_help(field)} |")
    return "\n".join(lines) + "\n"
