"""Settings for reading input. Each field yields a flag, a TOML key and a docs entry."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from topicmill.common.settings import SettingRule, Settings

TEXT = "text"  # the modality of the words
PHRASES = "phrases"
TITLE_FIELD = "|title"  # the internal field that holds the titles, if they are requested
TRANSACTION_TYPE_FIELD = "||"  # the internal field that holds the transaction types
LABEL_FIELD, LABEL_PREFIX = "label", "__label__"
Format = Literal[
    "text", "jsonl", "json", "csv", "tsv", "plain-tsv", "xlsx", "parquet", "ris", "medline", "wos",
    "bibtex", "html", "vw", "mallet", "uci", "mm", "ldac", "libsvm",
]  # fmt: skip


def parse_weights(items: list[str]) -> dict[str, float]:
    """Parse items of the form NAME or NAME=WEIGHT. The default weight is 1."""
    weights = {}
    for item in items:
        name, _, weight = (part.strip() for part in item.partition("="))
        if not name or name in weights:
            raise ValueError("each item needs a unique, non-empty name")
        weights[name] = float(weight or 1)
        if not 1e-6 <= weights[name] <= 1e6:
            raise ValueError("a weight must be between 0.000001 and 1000000")
    return weights


class InputSettings(Settings):
    """Input files"""

    format: Format | None = Field(
        None, description="The file format. By default it is detected from names and contents."
    )
    encoding: str = Field("utf-8", description="The text encoding, if it is not Unicode.")
    text_field: str = Field(
        "text",
        description="The field, column or namespace that holds the text, or a comma-separated"
        " list of them. Use dots to address nested objects.",
    )
    id_field: str = Field("id", description="The field that holds a document's id.")
    title_field: str = Field("title", description="The field that search shows as the title.")
    modality: Annotated[list[str], SettingRule.OPT_IN] = Field(
        [],
        description="A field to model as a modality, as NAME or NAME=WEIGHT. The name `text`"
        " refers to the words. May be repeated.",
    )
    text_modality: Annotated[list[str], SettingRule.OPT_IN] = Field(
        [],
        description="A free-text field, such as a translation, to model as a modality with its own"
        " language and filters. May be repeated.",
    )
    transaction: Annotated[list[str], SettingRule.OPT_IN] = Field(
        [],
        description="Comma-separated columns whose tokens have a common topic in each row. Rows"
        " with the same id form one document. May be repeated.",
    )
    type_field: Annotated[str | None, SettingRule.OPT_IN] = Field(
        None, description="The column that names a transaction's type."
    )
    weight_field: Annotated[str | None, SettingRule.OPT_IN] = Field(
        None, description="The column that holds a transaction's weight."
    )
    type_weight: Annotated[list[str], SettingRule.OPT_IN] = Field(
        [], description="The weight of a transaction type, as NAME=WEIGHT. May be repeated."
    )
    label_field: str | None = Field(
        None, description="The field that holds the labels. For a classifier, by default `label`."
    )
    label: str = Field(
        LABEL_PREFIX, pattern=r"^\S+$", description="The prefix that marks a word as a label."
    )
    date_field: str | None = Field(None, description="The field that holds a document's date.")
    date_order: Literal["dmy", "mdy"] | None = Field(
        None, description="The order of day and month in 01/02/2024. By default it is inferred."
    )
    list_separator: str | None = Field(
        None, min_length=1, description="The separator of labels or tokens within one cell."
    )
    sheet: str | None = Field(None, description="The sheet to read, if a workbook has several.")
    vocabulary: str | None = Field(
        None,
        description="The vocabulary file of a bag-of-words format. By default it is looked up in"
        " the input's directory.",
    )

    @field_validator("modality", "type_weight")
    @classmethod
    def _validate_weights(cls, items: list[str]) -> list[str]:
        parse_weights(items)
        return items

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.type_field or self.weight_field) and not self.transaction:
            raise ValueError("--type-field and --weight-field need --transaction")
        if TEXT in self.text_modality:
            raise ValueError("--text-modality must name a field other than `text`")
        return self

    @property
    def text_names(self) -> list[str]:
        """The candidate names of the text field, in order of preference."""
        return [self.text_field]

    @property
    def id_names(self) -> list[str]:
        """The candidate names of the id field, in order of preference."""
        return [self.id_field]

    @property
    def modality_weights(self) -> dict[str, float]:
        return dict.fromkeys(self.text_modality, 1.0) | parse_weights(self.modality)

    @property
    def reads_titles(self) -> bool:
        return TITLE_FIELD in self.modality

    @property
    def type_weights(self) -> dict[str, float]:
        return parse_weights(self.type_weight)

    @property
    def transaction_columns(self) -> dict[str, list[str]]:
        return {spec: [name.strip() for name in spec.split(",")] for spec in self.transaction}

    @property
    def metadata_fields(self) -> list[str]:
        """The fields that are stored with a document, besides the text and the id."""
        columns = (name for group in self.transaction_columns.values() for name in group)
        names = *self.modality_weights, *columns, self.label_field, self.date_field
        return [name for name in dict.fromkeys(names) if name and name not in (TEXT, TITLE_FIELD)]

    @property
    def fields(self) -> list[str]:
        """The fields to read, besides the text and the id."""
        names = *self.metadata_fields, self.type_field, self.weight_field
        return [name for name in dict.fromkeys(names) if name]

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError("no such text encoding") from None
        return codecs.lookup(name).name


class InferenceInputSettings(InputSettings):
    """Input settings for a trained model, which prefer its text and id fields if present."""

    trained_text: str = TEXT
    trained_id: str = "id"

    @staticmethod
    def extract_values(training_settings: dict[str, Any]) -> dict[str, Any]:
        """Return the settings of the training run that also apply to inference input."""
        names = {"label_field", "label", "date_field", "date_order", "list_separator"}
        names |= {"title_field", "text_modality", "transaction", "type_field", "weight_field"}
        values = {name: training_settings.get(name) for name in names}
        values |= {
            "trained_text": training_settings.get("text_field"),
            "trained_id": training_settings.get("id_field"),
        }
        return {name: value for name, value in values.items() if value is not None}

    @property
    def text_names(self) -> list[str]:
        return [self.trained_text] * (self.text_field == TEXT) + [self.text_field]

    @property
    def id_names(self) -> list[str]:
        return [self.trained_id] * (self.id_field == "id") + [self.id_field]
