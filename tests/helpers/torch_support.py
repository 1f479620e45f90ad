"""Compares a function under the torch.compile back end with the same function in eager torch."""

import copy

import pytest
import torch
from torch.utils import _pytree as pytree

from weftgrad.frontends.torch import backend

# torch warns of its own deprecated calls while it traces.
QUIET_TORCH = pytest.mark.filterwarnings("ignore:::torch", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_torch():
    torch._dynamo.reset()
    torch.manual_seed(0)
    backend._reported.clear()
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def compiled(function, fallback=False, freezing=False, **arguments):
    options = {"fallback": fallback, "freezing": freezing}
    arguments.setdefault("fullgraph", True)
    return torch.compile(function, backend="weftgrad", options=options, **arguments)


def same(got, want, tolerance=1e-4):
    """Relative to the largest element of each tensor."""
    for a, b in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        if isinstance(b, torch.Tensor) and b.numel() and b.dtype.is_floating_point:
            scale = float(b.detach().abs().nan_to_num(0, 0).max())
            torch.testing.assert_close(a, b, rtol=0, atol=tolerance * scale + 1e-7, equal_nan=True)
        else:
            torch.testing.assert_close(a, b)


def with_gradients(function, inputs, parameters=()):
    """The results, and the gradients of a loss that weighs each element differently."""
    results = function(*inputs)
    outputs = [y for y in pytree.tree_leaves(results) if getattr(y, "requires_grad", False)]
    sources = [x for x in (*inputs, *parameters) if getattr(x, "requires_grad", False)]
    if not outputs:
        return results, []
    loss = sum((y * torch.arange(y.numel()).reshape(y.shape).cos()).sum() for y in outputs)
    return results, torch.autograd.grad(loss, sources, materialize_grads=True)


def check_function(function, *calls, tolerance=1e-4, **arguments):
    fast = compiled(function, **arguments)
    for inputs in calls:
        same(with_gradients(fast, inputs), with_gradients(function, inputs), tolerance)


def check_module(module, *calls, tolerance=1e-4, **arguments):
    """A twin runs eagerly, so that buffers are compared too. All gradients share one scale."""
    twin, fast = copy.deepcopy(module), compiled(module, **arguments)
    for inputs in calls:
        got, ours = with_gradients(fast, inputs, module.parameters())
        want, theirs = with_gradients(twin, inputs, twin.parameters())
        same(got, want, tolerance)
        if theirs:
            same(*(torch.cat([g.flatten() for g in x]) for x in (ours, theirs)), tolerance)
        same(dict(module.named_buffers()), dict(twin.named_buffers()), tolerance)


def variable(*shape):
    return torch.randn(shape, requires_grad=True)


def tiny_transformer(family):
    """In evaluation mode, so with no dropout. Each family takes the names that it knows."""
    import transformers

    config = transformers.AutoConfig.for_model(family)
    sizes = {
        **dict.fromkeys(["hidden_size", "embedding_size"], 64),
        **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "hidden_dim"], 128),
        **dict.fromkeys(["num_hidden_layers", "decoder_layers", "num_decoder_layers"], 2),
        **dict.fromkeys(["num_attention_heads", "decoder_attention_heads"], 4),
        **{"head_dim": 16, "rotary_dim": 8, "num_key_value_heads": 2, "sliding_window": 16},
        **{"word_embed_proj_dim": 64, "vocab_size": 100},
        **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False},
    }
    known = {x: n for x, n in sizes.items() if x in config.to_dict() or x in config.attribute_map}
    return transformers.AutoModel.from_config(type(config)(**known)).eval()


class Hidden(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens, mask):
        extra = {"decoder_input_ids": tokens} if self.inner.config.is_encoder_decoder else {}
        return self.inner(input_ids=tokens, attention_mask=mask, **extra).last_hidden_state
