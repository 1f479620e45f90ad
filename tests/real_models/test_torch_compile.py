"""Public architectures under torch.compile, with no fallback, against eager torch."""

import pytest
import timm
import torch
import transformers
from example_support import example
from torch_support import QUIET_TORCH, Hidden, check_module, tiny_transformer
from torch_support import fresh_torch as fresh_torch

pytestmark = QUIET_TORCH
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

IMAGE_MODELS = {  # With the side of a picture.
    "densenet121": 64,
    "regnety_002": 64,
    "resnest14d": 64,
    "ghostnet_100": 64,
    "repvgg_a0": 64,
    "dm_nfnet_f0": 64,
    "inception_v3": 139,
    "mobilevit_xxs": 128,
    "poolformer_s12": 64,
    "mixer_s32_224": 224,
    "pvt_v2_b0": 64,
    "xcit_nano_12_p16_224": 224,
    "maxvit_rmlp_pico_rw_256": 256,
    "eva02_tiny_patch14_224": 224,
}
TEXT_MODELS = """
    llama qwen3 gemma2 phi3 mistral gpt_neox gptj opt bloom falcon roberta distilbert albert
    deberta-v2 modernbert electra mpnet bart mt5 mamba mixtral
"""


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_an_image_model(name):
    """In float64, since in float32 a few ReLUs flip, which moves a gradient by some percent."""
    model, side = timm.create_model(name, num_classes=10).double().train(), IMAGE_MODELS[name]
    model.drop_rate = 0
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0
    for weight in model.parameters():
        if not weight.any():  # It would hide a branch.
            torch.nn.init.normal_(weight, std=0.1)
    x = torch.randn(2, 3, side, side, dtype=torch.float64)
    check_module(model, [x], tolerance=1e-7)
    with torch.no_grad():
        check_module(model.float().eval(), [x.float()], tolerance=1e-3, freezing=True)


@pytest.mark.parametrize("family", TEXT_MODELS.split())
def test_a_text_model_on_padded_batches(family):
    calls = []
    for length in (19, 33):
        mask = torch.arange(length) < torch.tensor([[length], [length - 5]])
        calls.append([torch.randint(3, 99, (2, length)), mask.long()])
    check_module(Hidden(tiny_transformer(family)), *calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_eagers_text(cache):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    options = {"max_new_tokens": 40, "do_sample": False, "cache_implementation": cache}
    prompts = [tokenizer(x, return_tensors="pt") for x in ("The sea is", "To bake bread, first")]
    wanted = [model.generate(**prompt, **options).tolist() for prompt in prompts]
    model.forward = torch.compile(model.forward, backend="weftgrad", options={"fallback": False})
    assert [model.generate(**prompt, **options).tolist() for prompt in prompts] == wanted


def test_the_lora_example_follows_eagers_losses(compiled):
    script = example("finetune_lora")
    lines = [f"{n} times {n} is {n * n}." + " That is a square." * (n % 5) for n in range(40)]
    got, want = (script.train(lines, SMOL, 50, backend)[1] for backend in ("weftgrad", None))
    torch.testing.assert_close(got, want, rtol=1e-2, atol=0)
    assert sum(got[-5:]) < sum(got[:5]) / 2 and len(compiled) == 2
