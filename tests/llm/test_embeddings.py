"""Encoders against transformers' hidden states, pooled as sentence-transformers describes."""

import json

import pytest
import tiny_models
import torch
from support import check
from tiny_models import TEXT, edit_json, save_encoder

from weftgrad import llm
from weftgrad.errors import FormatError
from weftgrad.llm import GenerationError

TEXTS = ["a", TEXT.strip(), "the <|end|> cat", "mats " * 50 + "x"]  # Token 1 is RoBERTa's padding.


def weighted(x):
    weights = torch.arange(1, len(x) + 1.0)[:, None]
    return (x * weights).sum(0) / weights.sum()


CASES = {
    "no files": ("bert", None, lambda x: x.mean(0)),
    "cls": ("roberta", {"pooling_mode": "cls"}, lambda x: x[0]),
    "older": (
        "xlm-roberta",
        {"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": True},
        lambda x: torch.cat([x.amax(0), x.mean(0)]),
    ),
    "normalized": (
        "bert",
        {"pooling_mode": ["lasttoken", "weightedmean", "mean_sqrt_len_tokens"]},
        lambda x: torch.cat([x[-1], weighted(x), x.sum(0) / len(x) ** 0.5]),
    ),
}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", CASES)
def test_vectors_are_transformers_and_alike_in_any_batch(name, tmp_path):
    family, pooling, pool = CASES[name]
    theirs = save_encoder(tmp_path, family, pooling, normalize=name == "normalized")
    ours = llm.load(tmp_path)
    together = ours.embed(TEXTS * 3).numpy()
    for text, row in zip(TEXTS * 3, together, strict=True):
        want = pool(theirs(torch.tensor([ours.tokenizer.encode(text).ids])).last_hidden_state[0])
        check(row, want / (want.norm() if name == "normalized" else 1), atol=1e-4)
        check(ours.embed(text), row)


def test_each_kind_of_model_refuses_the_others_work(tmp_path):
    save_encoder(tmp_path / "encoder", pooling={"pooling_mode": "mean"})
    edit_json(tmp_path / "encoder/sentence_bert_config.json", max_seq_length=8)
    tiny_models.save(tmp_path / "decoder")
    encoder, decoder = (llm.load(tmp_path / name) for name in ("encoder", "decoder"))
    for call, given, message in (
        (encoder.generate, "a", "gives only embeddings"),
        (encoder.embed, ["a", TEXT], "and the context 8"),
        (decoder.embed, "a", "gives no embeddings"),
    ):
        with pytest.raises(GenerationError, match=message):
            call(given)


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("modules.json", [{"type": "a.Transformer"}, {"type": "a.Dense"}], "Transformer, Dense"),
        (
            "modules.json",
            [{"type": "Transformer"}, {"type": "Pooling", "path": ".."}],
            "not in the",
        ),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode is 'median'"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "default_prompt"),
    ],
)
def test_pooling_that_cannot_be_followed_is_refused(file, values, message, tmp_path):
    save_encoder(tmp_path, pooling={"pooling_mode": "mean"})
    (tmp_path / file).write_text(json.dumps(values))
    with pytest.raises(FormatError, match=message):
        llm.load(tmp_path)
