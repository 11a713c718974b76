import pytest
import torch
from torch.nn import functional as F

from adjepa_bench import make_spec
from adjepa_bench.networks import ActionMLP, StackedFrames


@pytest.mark.parametrize("geometry", [(3, 1, 1), (4, 4, 0)])
def test_interleaved_rows_equal_frames_stacked_as_channels(geometry):
    torch.manual_seed(0)
    layer, obs = StackedFrames(2, 3, 5, *geometry), torch.randint(256, (4, 2, 8, 12, 3)).byte()
    stacked = (obs.permute(0, 1, 4, 2, 3).flatten(1, 2).float() - 128) / 64
    weight = layer.weight.unflatten(2, (-1, 2)).permute(0, 3, 1, 2, 4).flatten(1, 2)
    torch.testing.assert_close(layer(obs), F.conv2d(stacked, weight, layer.bias, *geometry[1:]))


@pytest.mark.parametrize("task_id", ["Synthetic-Linear-dw2-v0", "Synthetic-Continuous-dw16-v0"])
def test_action_mlp_equals_mlp_of_concatenated_inputs(task_id):
    torch.manual_seed(0)
    spec = make_spec(task_id)
    network, z = ActionMLP(spec, 7, 3, embedding_dim=4), torch.randn(6, 7)
    actions = torch.randint(5, (1, 9)) if spec.discrete else torch.randn(1, 9, 2)
    embedded = network.embed(spec.action_vectors(actions)).expand(6, 9, 4)
    expected = network.rest(network.first(torch.cat([z[:, None].expand(6, 9, 7), embedded], -1)))
    torch.testing.assert_close(network(z, actions), expected)
    torch.testing.assert_close(network(z, actions, average=True), expected.mean(1, keepdim=True))
