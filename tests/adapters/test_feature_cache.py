import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adjepa_adapters.dino_wm import DinoWM
from adjepa_adapters.feature_cache import FeatureCache
from adjepa_bench import make_spec
from adjepa_bench.models.attributes import find_changes, take_snapshot

FRAMES = torch.randint(256, (80, 4, 4, 3), generator=torch.Generator().manual_seed(0)).byte()
FEATURE_BYTES = 4 * 48


class Backbone:
    def __init__(self):
        self.frame_count = 0

    def __call__(self, frames):
        self.frame_count += len(frames)
        return frames.flatten(1).float().sqrt()


@given(
    st.lists(st.lists(st.integers(0, 79), min_size=1, max_size=100), min_size=1, max_size=5),
    st.sampled_from([0, 3, 80]),
)
def test_features_equal_the_backbones_at_any_capacity(requests, capacity):
    cache, backbone = FeatureCache(capacity * FEATURE_BYTES), Backbone()
    for indices in requests:
        assert torch.equal(
            cache.get_features(FRAMES[indices], backbone), Backbone()(FRAMES[indices])
        )
    if capacity == len(FRAMES):
        assert backbone.frame_count == len(set().union(*requests))


@pytest.mark.parametrize(("index", "expected_count"), [(0, 0), (1, 1), (2, 0), (3, 0)])
def test_least_recently_used_frame_is_evicted(index, expected_count):
    cache, backbone = FeatureCache(3 * FEATURE_BYTES), Backbone()
    for indices in ([0, 1, 2], [0], [3]):
        cache.get_features(FRAMES[indices], Backbone())
    cache.get_features(FRAMES[[index]], backbone)
    assert backbone.frame_count == expected_count


def test_entries_do_not_prevent_resuming():
    cache = FeatureCache(2**20)
    before = take_snapshot({"cache": cache}, id, [])
    cache.get_features(FRAMES, Backbone())
    assert not find_changes(before, take_snapshot({"cache": cache}, id, []))


def test_dino_wm_runs_its_backbone_once_for_each_frame_until_weights_are_loaded():
    model = DinoWM(make_spec("DMC-CheetahRun-Clean-v0"), DinoWM.Config(grid_size=1))
    frame_counts = []
    model.network.backbone.register_forward_pre_hook(lambda _, x: frame_counts.append(len(x[0])))
    obs = FRAMES[torch.tensor([[0, 1, 2], [1, 2, 3]])]
    tokens = model.embed_frames(obs)
    assert torch.equal(model.train().embed_frames(obs), tokens) and frame_counts == [4]

    state = copy.copy(model.state_dict())
    state["network.backbone.layernorm.bias"] = state["network.backbone.layernorm.bias"] + 1
    model.load_state_dict(state)
    torch.testing.assert_close(model.embed_frames(obs), tokens + 1)
