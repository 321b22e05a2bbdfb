"""The syntax of `--regularizer`: `NAME STRENGTH option=value ...`."""

import shlex
from dataclasses import dataclass
from typing import Self

from topicmill.common.errors import TopicmillError


@dataclass(frozen=True)
class RegularizerSpec:
    """A regularizer's name and unvalidated options. Creating one imports no custom code."""

    name: str  # a built-in name, `file.py:Class` or `module:Class`
    options: dict[str, str]  # by field name, including `strength`
    source_text: str | None = None  # if it was parsed

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            name, *arguments = shlex.split(text) or [""]
        except ValueError as error:
            raise TopicmillError(f"--regularizer {text!r}: {error}") from error
        options = {}
        if arguments and "=" not in arguments[0] and arguments[0] != "absolute":
            options["strength"] = arguments.pop(0)
        for argument in arguments:
            key, separator, value = argument.partition("=")
            options[key.replace("-", "_")] = value if separator else "true"
        return cls(name, options, text)

    @classmethod
    def create(cls, name: str, strength: float, **options: object) -> Self:
        values = {"strength": strength} | options
        return cls(name, {key: str(value) for key, value in values.items()})

    def replace_strength(self, strength: float) -> Self:
        return type(self)(self.name, self.options | {"strength": str(strength)})

    def format_text(self) -> str:
        """Return text that parses to this spec, for storage and error messages."""
        if self.source_text is not None:
            return self.source_text
        arguments = [
            key if (key, value) == ("absolute", "true") else f"{key}={value}"
            for key, value in self.options.items()
            if key != "strength"
        ]
        return shlex.join([self.name, self.options["strength"], *arguments])

    @property
    def is_custom(self) -> bool:
        return ":" in self.name

    @property
    def uses_topic_groups(self) -> bool:
        """Whether the `topics` option lists `subject` or `background`."""
        items = self.options.get("topics", "").lower().split(",")
        return "subject" in items or "background" in items


def parse_regularizers(texts: list[str] | None) -> list[RegularizerSpec]:
    return [RegularizerSpec.parse(text) for text in texts or []]
