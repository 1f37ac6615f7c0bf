import pytest
import torch
from torch import nn
from torch.nn import functional

from fedmm_audit.tracing.graph import ParameterName
from fedmm_audit.tracing.interception import EmbeddingSubstitution, capture_layer_call
from fedmm_audit.tracing.tracer import trace_model


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleDict({"rnn": nn.LSTM(3, 4, batch_first=True)})
        self.frozen = nn.Linear(2, 2).requires_grad_(False)
        self.norm = nn.BatchNorm1d(2, affine=False)
        self.weight = nn.Parameter(torch.randn(5, 6))

    def forward(self, inputs):
        states = self.encoder["rnn"](inputs["signal"])[0]
        if states.abs().sum() > 0:
            states = functional.dropout(states, 0.5).relu_()
        joined = states.new_zeros(len(states), 6)
        joined[:, :4] = states[:, -1]
        joined[:, 4:] = self.norm(self.frozen(inputs["vector"] + torch.rand(2)))
        return functional.linear(joined, self.weight)


def build_batch():
    return {"signal": torch.rand(4, 7, 3), "vector": torch.rand(4, 2)}


def test_graph_has_layers_parameters_and_data_flow():
    graph = trace_model(Branching(), build_batch())
    (lstm,) = graph.list_next_layers(graph.inputs["signal"])
    assert lstm.label == "LSTM at `encoder.rnn`"
    assert "encoder.rnn.weight_hh_l0" in lstm.parameters
    (dense,) = graph.list_next_layers(lstm)
    assert (dense.label, dense.args[1]) == ("linear in `Branching`", ParameterName("weight"))
    assert graph.list_next_layers(graph.inputs["vector"]) == [dense]
    assert graph.list_next_layers(dense) == [graph.operations[-1]]
    between = [operation.name for operation in graph.list_between(lstm, dense)]
    assert between == ["dropout", "relu_", "__getitem__", "__setitem__", "__setitem__"]


def test_tracing_skips_dropout_and_draws_no_random_number():
    module, batch = Branching(), build_batch()
    rng_state = torch.get_rng_state()
    graph = trace_model(module, batch)
    assert torch.equal(rng_state, torch.get_rng_state())
    expected = module.encoder["rnn"](batch["signal"])[0][:, -1].relu()
    torch.testing.assert_close(graph.operations[-2].args[0][:, :4], expected)


def test_captured_input_keeps_its_gradient():
    module, inputs = nn.Sequential(nn.Tanh(), nn.Linear(2, 2)), torch.zeros(1, 2).requires_grad_()
    call = capture_layer_call(module, "1.weight", lambda: module(inputs))
    assert torch.autograd.grad(call.args[0].sum(), inputs)[0].tolist() == [[1, 1]]
    with pytest.raises(LookupError, match=r"1\.weight"):
        capture_layer_call(module, "1.weight", lambda: module[0](inputs))


def test_substituted_embeddings_follow_transposed_tokens():
    module = nn.ModuleDict({"words": nn.Embedding(3, 2), "other": nn.Embedding(3, 2)})
    substitution, (first, second) = EmbeddingSubstitution(module), torch.rand(2, 4, 5, 2)
    tokens = [substitution.add_vectors("words.weight", vectors) for vectors in (first, second)]
    with substitution:
        assert torch.equal(module["words"](tokens[0].T), first.transpose(0, 1))
        assert torch.equal(module["words"](tokens[1]), second)
        assert module["other"](tokens[1]).shape == second.shape
