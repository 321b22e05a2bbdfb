"""The generated constructors of the estimators."""

import inspect
import re

import pytest

import topicmill
from tests.conftest import generate_planted_texts
from topicmill._generate_constructors import MODEL_NAMES, OUTPUT_PATH, format_constructors


def test_the_generated_constructors_are_current():
    assert OUTPUT_PATH.read_text(encoding="utf-8") == format_constructors(), "run `make docs`"


@pytest.mark.parametrize("class_name", MODEL_NAMES)
def test_every_parameter_is_annotated_and_documented(class_name):
    estimator_class = getattr(topicmill, class_name)
    parameters = inspect.signature(estimator_class).parameters
    documented = re.findall(r"^(\w+) : ", inspect.getdoc(estimator_class.__init__), re.MULTILINE)
    assert documented == list(parameters)
    assert estimator_class().get_params() == {name: p.default for name, p in parameters.items()}
    assert all(parameter.annotation is not parameter.empty for parameter in parameters.values())


@pytest.mark.parametrize(("arguments", "expected"), [({}, False), ({"anneal": True}, True)])
def test_an_anneal_argument_overrides_the_preset(arguments, expected):
    estimator = topicmill.LDA(2, config="plain", passes=20, threads=1, **arguments)
    estimator.fit(generate_planted_texts(20, 20, seed=0))
    assert estimator.model_.training["settings"]["anneal"] is expected
