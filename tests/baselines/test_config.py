"""Every baseline validates its configuration and names the invalid field."""

import dataclasses
import math

import pytest

from adjepa_bench import UsageError, list_models
from adjepa_bench.models.config import build_config
from adjepa_bench.models.registry import find_model
from adjepa_bench.protocol import CONTROLS


@pytest.mark.parametrize("name", [name for name in list_models() if name not in CONTROLS])
def test_negative_and_non_finite_values_are_rejected(name):
    model_class = find_model(name).load()
    for field in dataclasses.fields(model_class.Config):
        if field.name != "separation_threshold":  # Any threshold is meaningful.
            for value in (-1, math.nan, math.inf):
                with pytest.raises(UsageError, match=field.name):
                    build_config(model_class, {field.name: value})


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("centered", "candidates", 1),
        ("centered", "ema", 1.1),
        ("anchored", "features", 0),
        ("repo", "initial_beta", 0),
        ("rssm", "batch_share", 0),
        ("rssm", "batch_share", 1.5),
    ],
)
def test_out_of_range_value_is_rejected(name, field, value):
    with pytest.raises(UsageError, match=field):
        build_config(find_model(name).load(), {field: value})
