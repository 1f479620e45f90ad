"""Logits against transformers', for each family and each way to store it."""

import json

import gguf
import numpy as np
import pytest
import tiny_models
import to_gguf
import torch
from support import check
from tiny_models import edit_json, logits_of

from weftgrad import Context, Device, GlobalCounters, llm
from weftgrad.lazy import plans
from weftgrad.llm.interleaved import has_byte_dots
from weftgrad.runtime import programs

TOKENS = np.random.default_rng(0).integers(2, tiny_models.WORDS, 300).tolist()
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 80, "rope_theta": 500.0}
MODELS = {
    "gpt2": {"family": "gpt2"},
    "llama": {},
    "tied, sharded and narrow": {"tie_word_embeddings": True, "shard": "20KB", "dtype": "bfloat16"},
    "biases and wide heads": {"attention_bias": True, "mlp_bias": True, "head_dim": 16},
    "qwen2": {"family": "qwen2"},
    "qwen3": {"family": "qwen3", "head_dim": 16},
    "mistral": {"family": "mistral"},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    "llama3": {"rope_parameters": LLAMA3 | SHORT},
    "yarn": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SHORT},
}


def agrees(ours, theirs, lengths=(9, 10, 11, 12, 290, 291, 3), atol=2e-4):
    """A prompt, single tokens, a prompt of several pieces after those, and a step back."""
    want = logits_of(theirs, TOKENS[: max(lengths)])
    for length in lengths:
        check(ours.logits(TOKENS[:length]), want[length - 1], atol=atol)


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("name", MODELS)
def test_a_folder(name, tmp_path):
    (folder := tmp_path / "my modèle").mkdir()
    theirs = tiny_models.save(folder, **MODELS[name])
    assert (folder / "model.safetensors.index.json").exists() == ("sharded" in name)
    agrees(llm.load(folder), theirs)


def test_an_older_folder(tmp_path):
    theirs = tiny_models.save(tmp_path, **MODELS["linear"])
    (tmp_path / "model.safetensors").unlink()
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    scaling = {"type": "linear", "factor": 3}
    edit_json(path := tmp_path / "config.json", rope_parameters=None, rope_scaling=scaling)
    path.write_text(json.dumps(json.loads(path.read_text())), encoding="utf-8-sig")
    agrees(llm.load(tmp_path), theirs, (9, 10))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen2", "qwen3", "linear", "llama3", "yarn"])
def test_a_gguf_file(name, tmp_path):
    theirs = tiny_models.save(tmp_path, **MODELS[name])

    def scaled(writer):
        if name == "llama3":
            plain = 500 ** -(np.arange(0, 8, 2) / 8)
            factors = plain / theirs.model.rotary_emb.inv_freq.numpy()
            writer.add_tensor("rope_freqs.weight", factors.astype(np.float32))
        elif name in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(name))
            writer.add_rope_scaling_factor(theirs.config.rope_parameters["factor"])
            writer.add_rope_scaling_orig_ctx_len(80)

    to_gguf.convert(tmp_path, path := tmp_path / "ünï code.gguf", change=scaled)
    agrees(llm.load(path), theirs, (90, 91))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_narrow_weights_stay_narrow(kind, tmp_path):
    theirs, stored = tiny_models.save(tmp_path), gguf.GGMLQuantizationType[kind]
    for weight in (w for w in theirs.parameters() if w.ndim == 2):
        weight.data = torch.tensor(
            gguf.dequantize(gguf.quantize(weight.data.numpy(), stored), stored)
        )
    to_gguf.convert(tmp_path, path := tmp_path / "model.gguf", kind)
    ours = llm.load(path, context=16, exact=True)
    before = GlobalCounters.mem_used
    agrees(ours, theirs, (5, 9, 14, 15, 16, 2, 3, 4))
    assert GlobalCounters.mem_used - before < 4096  # Its least matrix has 2,048 in float32.


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_activations_are_rounded_to_bytes_unless_it_is_to_be_exact(kind, tmp_path):
    tiny_models.save(tmp_path)
    to_gguf.convert(tmp_path, path := tmp_path / "model.gguf", kind)
    rounding, exact = (llm.load(path, context=16, exact=x) for x in (False, True))
    for length in 9, 10:
        got, wanted = (x.logits(TOKENS[:length]).numpy() for x in (rounding, exact))
        error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
        assert error < 0.05 and (error > 1e-4) == has_byte_dots(Device["CPU"].target)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "atol"), [("bfloat16", 0.25), ("float16", 0.03)])
def test_narrow_arithmetic(dtype, atol, tmp_path):
    theirs = tiny_models.save(tmp_path)
    agrees(ours := llm.load(tmp_path, dtype), theirs, (9, 10), atol)
    assert np.abs(ours.logits(TOKENS[:9]).numpy() - logits_of(theirs, TOKENS[:9])[-1]).max() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_on_a_gpu(kind, tmp_path):
    tiny_models.save(tmp_path)
    to_gguf.convert(tmp_path, path := tmp_path / "model.gguf", kind)
    with Context(DEV="EMU"):
        emulated = llm.load(path, context=16)
    plain = llm.load(path, context=16, exact=True)
    for length in (9, 10):
        check(emulated.logits(TOKENS[:length]), plain.logits(TOKENS[:length]).numpy(), atol=2e-4)


def test_nothing_compiles_again(tmp_path, monkeypatch):
    tiny_models.save(tmp_path)
    model = llm.load(tmp_path)
    model.generate(TOKENS[:5], max_tokens=3, temperature=0.7)
    monkeypatch.delattr(plans, "_compile")
    monkeypatch.delattr(programs, "lower")
    for length in (1, 2, 70, 300, 257):
        model.generate(TOKENS[-length:], max_tokens=4, top_k=length, top_p=1 / length)
