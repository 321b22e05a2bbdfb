"""The base class of settings. Each field yields a flag, a config key and a Python argument."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, Self, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from topicmill.common.errors import TopicmillError

Options = dict[str, Any]  # values of settings by name, not yet validated


class SettingRule(Enum):
    """Field metadata, as in `Annotated[int, SettingRule.RESUMABLE]`."""

    OPT_IN = auto()  # it applies only to the models whose family lists it as supported
    RESUMABLE = auto()  # it may change on --resume
    NEEDS_INITIAL_MODEL = auto()  # it is an error without --from


@dataclass(frozen=True)
class DynamicChoices:
    """Field metadata for a string whose choices and their help are known only at run time."""

    list_values: Callable[[], tuple[str, ...]]
    describe: Callable[[], str]


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def get_value_type(field: FieldInfo) -> Any:
    """Return the annotation of `field` without its `| None`."""
    members = get_args(field.annotation)
    return members[0] if type(None) in members else field.annotation


def is_list_setting(field: FieldInfo) -> bool:
    return get_origin(get_value_type(field)) is list


def get_dynamic_choices(field: FieldInfo) -> DynamicChoices | None:
    return next((item for item in field.metadata if isinstance(item, DynamicChoices)), None)


def list_choices(field: FieldInfo) -> tuple[str, ...]:
    """Return the allowed values of `field`, or () if it is not an enumeration."""
    if dynamic_choices := get_dynamic_choices(field):
        return dynamic_choices.list_values()
    value_type = get_value_type(field)
    return get_args(value_type) if get_origin(value_type) is Literal else ()


class Settings(BaseModel):
    """The base of every group of settings."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def from_values(cls, values: Mapping[str, Any], source: str = "") -> Self:
        """Validate `values`. An error names the flag, or the key in the config file `source`."""
        try:
            return cls(**values)
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
            cause = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if error["loc"]:
                name = str(error["loc"][0])
                cause = f"{name if source else format_flag(name)} {error['input']!r}: {cause}"
            raise TopicmillError(f"{source}: {cause}" if source else cause) from None


S = TypeVar("S", bound=Settings)


def build_settings(group: type[S], options: Options, source: str = "") -> S:
    """Validate those of `options` that are fields of `group`. `source` names a config file."""
    values = {name: options[name] for name in group.model_fields if name in options}
    return group.from_values(values, source)
