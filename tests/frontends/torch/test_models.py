"""Small transformers, forwards and backwards. `tests/real_models` has many more."""

import pytest
import torch
import transformers
from example_support import example
from tokenizers import Tokenizer, models, pre_tokenizers
from torch_support import QUIET_TORCH, Hidden, check_module, compiled, tiny_transformer
from torch_support import fresh_torch as fresh_torch

pytestmark = [QUIET_TORCH, pytest.mark.slow]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_padded_batches_of_any_length(family):
    calls = []
    for length in (19, 33):
        mask = torch.arange(length) < torch.tensor([[length], [length - 5]])
        calls.append([torch.randint(3, 99, (2, length)), mask.long()])
        for x in calls[-1]:
            torch._dynamo.mark_dynamic(x, 1)
    check_module(Hidden(tiny_transformer(family)), *calls)


def test_generate():
    config = tiny_transformer("llama").config
    config.initializer_range, config.use_cache = 0.3, True
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    options = {"inputs": torch.tensor([[5, 9, 7]]), "min_new_tokens": 12, "max_new_tokens": 12}
    want = model.generate(**options)
    model.forward = compiled(model.forward)
    assert torch.equal(model.generate(**options), want) and len(want.unique()) > 6


def test_the_lora_example(tmp_path):
    words = {word: i for i, word in enumerate(["pad", "start", "end", *"abcdefgh"])}
    tokenizer = Tokenizer(models.WordLevel(words, "pad"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end")
    fast.save_pretrained(tmp_path)
    config = tiny_transformer("llama").config
    config.initializer_range = 0.1
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    lines = [" ".join("abcdefgh"[:n]) for n in range(3, 9)]
    (text := tmp_path / "my tèxt.txt").write_text("\ufeff" + "\r\n\r\n".join(lines), "utf-8")

    script = example("finetune_lora")
    assert script.read_examples(text) == lines
    got, want = (script.train(lines, tmp_path, 20, backend)[1] for backend in ("weftgrad", None))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=0)
    assert got[-1] < got[0] - 0.3
