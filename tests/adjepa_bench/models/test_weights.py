import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from adjepa_bench import ModelError, UsageError
from adjepa_bench.models.weights import check_serializable, load_into, pack, unpack


class WithExtraState(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def make_tied_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    return model


def test_nested_extra_state_survives_saving(tmp_path):
    extra = {"size": 5, 3: (0.1, None, ["text", True]), "dict": {"tensor": torch.arange(3)}}
    (path := tmp_path / "weights").write_bytes(pack(WithExtraState(extra).state_dict(), {"a": 1}))
    load_into(loaded := WithExtraState(None), path)
    assert repr(loaded.extra) == repr(extra)
    assert unpack(path)[1] == {"format_version": 1, "a": 1}


def test_numpy_extra_state_keeps_its_types(tmp_path):
    read_only = np.broadcast_to(np.float16(2), (2, 3))
    arrays = [read_only, np.arange(6).reshape(2, 3).T[::-1], np.array(True), np.zeros((0, 2))]
    extra = {"arrays": arrays, "key": np.array([1, 2**32 - 1], np.uint32), "rate": np.float32(0.1)}
    (path := tmp_path / "weights").write_bytes(pack(WithExtraState(extra).state_dict(), {}))
    load_into(loaded := WithExtraState(None), path)
    assert repr(loaded.extra) == repr(extra)


@pytest.mark.parametrize("value", [{1, 2}, np.array([None]), np.ma.masked_less([1, 2], 2)])
def test_unsupported_extra_state_is_refused_by_key(value):
    with pytest.raises(ModelError, match=rf"'_extra_state'.*{type(value).__name__}"):
        check_serializable(WithExtraState({"seen": value}))


def test_tensors_are_stored_in_format_1():
    state, header = nn.Linear(2, 2).state_dict(), '{"format_version": 1, "model": "name"}'
    assert pack(state, {"model": "name"}) == safetensors.torch.save(state, {"adjepa_bench": header})


def test_tied_weights_from_save_model_load(tmp_path):
    saved, loaded = make_tied_model(), make_tied_model()
    safetensors.torch.save_model(saved, path := str(tmp_path / "weights"))
    load_into(loaded, path)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), atol=0, rtol=0)
    with pytest.raises(UsageError, match=r"Missing key.*weight"):
        load_into(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), path)


@pytest.mark.parametrize(
    "header",
    [[], {"format_version": "1"}, {"extra_state": {"a": {"tensor": "b"}}}, {"format_version": 2}],
)
def test_malformed_or_newer_header_is_refused(tmp_path, header):
    safetensors.torch.save_file({}, tmp_path / "weights", {"adjepa_bench": json.dumps(header)})
    with pytest.raises(UsageError, match=r"malformed|newer"):
        unpack(tmp_path / "weights")
