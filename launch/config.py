"""Config files and presets, in TOML."""

import difflib
import re
import tomllib
from importlib import resources
from pathlib import Path

import tomli_w

from topicmill.common.errors import TopicmillError
from topicmill.common.settings import Options, build_settings
from topicmill.launch.settings import get_setting_fields, list_setting_groups

_SETTING_ALIASES = {"epoch": "passes", "thread": "threads"}


def normalize_setting_name(spelling: str) -> str:
    """Return the setting for a flag or key, such as min-count, minCount or epoch."""
    name = re.sub("(?<=[a-z])(?=[A-Z])|-", "_", spelling).lower()
    return _SETTING_ALIASES.get(name, name)


def format_toml(options: Options) -> str:
    """Return a config file of the options that are not None."""
    return tomli_w.dumps({name: value for name, value in options.items() if value is not None})


def list_presets() -> dict[str, Path]:
    directory = Path(str(resources.files("topicmill") / "configs"))
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


def read_config(name: str | None) -> Options:
    """Return the validated options in the TOML file or preset `name`."""
    if name is None:
        return {}
    path = Path(name) if Path(name).is_file() else list_presets().get(name)
    if path is None:
        presets = ", ".join(list_presets())
        raise TopicmillError(f"{name}: no such file or preset; presets are {presets}")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise TopicmillError(f"{path}: {error}") from error
    options = {normalize_setting_name(key): value for key, value in table.items()}
    fields = get_setting_fields()
    for key in options:
        if key not in fields:
            matches = difflib.get_close_matches(key, fields, 1)
            hint = "".join(f"; did you mean {match!r}?" for match in matches)
            raise TopicmillError(f"{path}: unknown setting {key!r}{hint}")
    groups = (build_settings(group, options, str(path)) for group in list_setting_groups())
    validated = {key: value for group in groups for key, value in group}
    return {key: validated[key] for key in options}
