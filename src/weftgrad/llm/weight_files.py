"""Reads the weights that transformers saves, and gives them GGUF's names and conventions."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

from weftgrad.llm.checkpoint import Architecture, Weight, split_joined_weights
from weftgrad.llm.families import Family
from weftgrad.llm.fields import Fields
from weftgrad.llm.hub import Files
from weftgrad.nn import state
from weftgrad.support.reading import fault
from weftgrad.tensor import Tensor

_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
_PREFIXES = "model|language_model|transformer|bert|roberta|encoder|embeddings"
_NAME = re.compile(rf"(?:(?:{_PREFIXES})\.)*(?:(?:layers?|h)\.(\d+)\.)?(.*)\.(\w+)")
_KINDS = {"weight": "weight", "bias": "bias", "gamma": "weight", "beta": "bias"}
_EXPERT = re.compile(r"(?<=\.experts\.)\d{1,9}(?=\.)")
_DERIVED = "rotary_emb.inv_freq"  # Old checkpoints have it.
_TABLES = "token_embd", "position_embd", "token_types", "output"  # These never have a bias.


def read_weights(
    files: Files, settings: Fields, family: Family, architecture: Architecture, mmap: bool
) -> dict[str, Weight]:
    weights = _renamed(_tensors(files, settings, mmap), family, files.name)
    split_joined_weights(weights, architecture, family.joins_mlp)
    _check_biases(weights, settings, family)
    if settings.get("tie_word_embeddings", bool, False):
        _tie(weights)
    elif "output.weight" not in weights and not family.style.is_encoder:
        raise fault(files.name, "its embeddings are not tied, but it lacks lm_head.weight")
    return weights


def _tensors(files: Files, config: Fields, mmap: bool) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for path in _weight_files(files, config):
        load = state.torch_load if path.suffix == ".bin" else state.safe_load
        if not isinstance(part := load(path, mmap=mmap), dict) or not all(
            isinstance(x, Tensor) for x in part.values()
        ):
            raise fault(path, "it is not a dict of tensors")
        found |= part
    return found


def _weight_files(files: Files, config: Fields) -> list[Path]:
    usual = (name + end for name in _WEIGHT_FILES for end in ("", ".index.json"))
    name = config.get("transformers_weights", str, "") or next(filter(files.find, usual), None)
    if name is None:
        raise fault(files.name, f"it has no {' or '.join(_WEIGHT_FILES)}")
    if not files.inside(name, config).endswith(".index.json"):
        return [files.need(name)]
    index = files.fields(name, is_needed=True)
    shards = dict.fromkeys(map(str, index.get("weight_map", dict).values()))
    return [files.need(files.inside(shard, index)) for shard in shards]


def _renamed(tensors: dict[str, Tensor], family: Family, source: str) -> dict[str, Weight]:
    """An unknown weight keeps its own name, for `check_weights` to report."""
    weights: dict[str, Weight] = {}
    experts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, x in _by_expert(tensors).items():
        if name.endswith(_DERIVED) or (family.unused and re.search(family.unused, name)):
            continue
        match = _NAME.fullmatch(_EXPERT.sub("*", name))
        if not match or match[2] not in family.names or match[3] not in _KINDS:
            weights[name] = x
            continue
        layer, part = match[1], family.names[match[2]]
        new_name = f"blk.{layer}." * bool(layer) + f"{part}.{_KINDS[match[3]]}"
        if expert := _EXPERT.search(name):
            experts[new_name][int(expert[0])] = x
        elif family.norm_offset and part.endswith("_norm"):
            weights[new_name] = x.float() + family.norm_offset
        else:
            weights[new_name] = x.T if family.is_transposed and layer and x.ndim == 2 else x
    for name, each in experts.items():
        if max(each) >= len(each) or len({x.shape for x in each.values()}) > 1:
            raise fault(source, f"the experts of {name} are not all there, or differ in shape")
        weights[name] = Tensor.stack(*(each[number] for number in range(len(each))))
    return weights


def _by_expert(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers 5 can also save all experts as two tensors, as it holds them."""
    found: dict[str, Tensor] = {}
    for name, x in tensors.items():
        if (
            match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", str(name))
        ) and x.ndim == 3:
            parts = match[2].split("_")
            for part, own in zip(parts, x.chunk(len(parts), 1), strict=False):
                found |= {f"{match[1]}.{n}.{part}_proj.weight": y for n, y in enumerate(own)}
        else:
            found[str(name)] = x
    return found


def _check_biases(weights: dict[str, Weight], settings: Fields, family: Family) -> None:
    """The network uses every bias that it finds, so those must match the settings."""
    wanted = set(family.biased.split())
    if family.biased == "*":
        parts = {*family.names.values(), "attn_q", "attn_k", "attn_v"}
        wanted = parts - {*_TABLES, "attn_qkv"}
    elif not wanted and settings.get("attention_bias", bool, False):
        wanted = {f"attn_{x}" for x in ("q", "k", "v", "output")}
    if settings.get("mlp_bias", bool, False):
        wanted |= {f"ffn_{x}" for x in ("gate", "up", "down")}
    found = {x[1] for name in weights if (x := re.fullmatch(r"(?:blk\.\d+\.)?(\w+)\.bias", name))}
    # Qwen's models that were rewritten as Llama's lack that bias, which transformers takes for 0.
    for part in sorted((found ^ wanted) - (wanted & {"attn_output"})):
        by, verb = "its model_type, attention_bias and mlp_bias", "not " * (part in found) + "have"
        raise fault(settings.name, f"by {by}, it should {verb} {part}.bias")


def _tie(weights: dict[str, Weight]) -> None:
    """As in transformers, a head that is stored and differs is used, whatever the settings say."""
    if (head := weights.get("output.weight")) is None:
        return
    embedding = weights.setdefault("token_embd.weight", head)
    assert isinstance(head, Tensor) and isinstance(embedding, Tensor)
    if head is embedding or (head.shape == embedding.shape and head.eq(embedding).all().item()):
        del weights["output.weight"]
