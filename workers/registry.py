"""The model families, which supply the choices of `--model`."""

from typing import TYPE_CHECKING

from topicmill.common.settings import Options
from topicmill.workers.em.family import EmFamily
from topicmill.workers.family import ModelFamily
from topicmill.workers.fasttext.family import FastTextFamily
from topicmill.workers.gibbs.family import GibbsFamily

if TYPE_CHECKING:
    from topicmill.corpus.packed.corpus import PackedCorpus

_FAMILIES: list[ModelFamily] = [GibbsFamily(), EmFamily(), FastTextFamily()]
DEFAULT_MODEL_NAME = _FAMILIES[0].model_names[0]


def register_family(family: ModelFamily) -> None:
    """Add a family. Every rank must call this before it runs a command."""
    if duplicates := set(family.model_names) & set(list_model_names()):
        raise ValueError(f"the model names {sorted(duplicates)} are already registered")
    _FAMILIES.append(family)


def list_families() -> tuple[ModelFamily, ...]:
    return tuple(_FAMILIES)


def list_model_names() -> tuple[str, ...]:
    return tuple(name for family in _FAMILIES for name in family.model_names)


def get_family(model_name: str) -> ModelFamily:
    """Return the family of a registered model name."""
    return next(family for family in _FAMILIES if model_name in family.model_names)


def add_inferred_model(options: Options, corpus: "PackedCorpus | None" = None) -> Options:
    """Return `options` with the `model` that they or `corpus` imply, unless they name one."""
    names = (family.infer_model_name(options, corpus) for family in _FAMILIES)
    return {"model": name} | options if (name := next(filter(None, names), None)) else options
