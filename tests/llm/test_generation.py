import io
import json
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from tiny_models import TEXT, edit_json

from weftgrad import llm
from weftgrad.cli.main import main
from weftgrad.llm import sampling, templates
from weftgrad.llm.checkpoint import Decoding
from weftgrad.llm.options import GenerationError
from weftgrad.llm.sampling import Sampler
from weftgrad.llm.text import Detokenizer, bytes_of

HELLO = [{"role": "user", "content": "{{ 1 + 1 }} größe"}]
DOUBLING = "{% set n = namespace(s=1) %}{% for _ in range(28) %}{% set n.s=n.s~n.s %}{% endfor %}"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, tiny_models.save(folder)


@pytest.fixture(scope="module")
def model(saved):
    return llm.load(saved[0])


def test_greedy_text_is_transformers(saved, model):
    prompt = model.tokenizer.encode(TEXT).ids
    want = saved[1].generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)
    assert list(model.tokens(TEXT, max_tokens=40)) == (want := want[0, len(prompt) :].tolist())
    assert model.generate(TEXT, max_tokens=40) == model.tokenizer.decode(want)
    assert (model.report.tokens, model.report.reason) == (40, "max_tokens")
    assert model.report.prompt_tokens == len(prompt)


def test_it_stops_at_a_stop_token_and_at_the_end_of_the_context(model, tmp_path):
    tokens = list(model.tokens("the", max_tokens=6))
    tiny_models.save(tmp_path)
    short = llm.load(tmp_path, context=len(model.tokenizer.encode("the").ids) + 3)
    assert list(short.tokens("the")) == tokens[:4] and short.report.reason == "context"
    edit_json(tmp_path / "generation_config.json", eos_token_id=[1, tokens[4]])
    assert list(llm.load(tmp_path).tokens("the")) == tokens[: tokens.index(tokens[4])]


def test_generations_can_take_turns(model):
    alone = [list(model.tokens(prompt, max_tokens=8)) for prompt in ("the cat", "the mats")]
    both = zip(*(model.tokens(p, max_tokens=8) for p in ("the cat", "the mats")), strict=True)
    assert list(map(list, zip(*both, strict=True))) == alone


def test_a_seed_repeats(model):
    texts = [model.generate("the", max_tokens=12, seed=seed) for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    "rules",
    [
        Decoding(),
        Decoding(temperature=0.5, top_k=4),
        Decoding(temperature=2.0, top_k=6, top_p=0.7),
        Decoding(top_p=1e-9),
        Decoding(top_k=2),
        Decoding(top_p=0.6),
        Decoding(min_p=0.2),
        Decoding(top_k=5, top_p=0.65),
        Decoding(temperature=2.0, top_p=0.95, min_p=0.5),
        Decoding(temperature=3.0, top_p=0.7, min_p=0.1, is_temperature_last=True),
    ],
)
@pytest.mark.parametrize("shortlist", [3, 8])
def test_draws_follow_the_distribution_of_transformers(rules, shortlist, monkeypatch):
    monkeypatch.setattr(sampling, "SHORTLIST", shortlist)
    scores = logits = torch.tensor([[0.3, 2.0, -1.0, 1.1, -torch.inf, 0.9, 1.6, -0.2]])
    steps = [
        transformers.TopKLogitsWarper(rules.top_k or 8),
        transformers.TopPLogitsWarper(rules.top_p),
        transformers.MinPLogitsWarper(rules.min_p),
    ]
    warmth = transformers.TemperatureLogitsWarper(rules.temperature)
    for step in [*steps, warmth] if rules.is_temperature_last else [warmth, *steps]:
        scores = step(None, scores)
    sampler, rules, want = Sampler(8, "CPU"), replace(rules, is_random=True), scores[0].softmax(0)
    draws = np.linspace(0, 1, 2000)
    counts = Counter(sampler.pick(logits.numpy(), 0, None, rules, draw) for draw in draws)
    assert set(counts) == set(want.nonzero().flatten().tolist())
    np.testing.assert_allclose([counts[i] / 2000 for i in range(8)], want, atol=0.002)


@pytest.mark.parametrize("is_random", [False, True])
def test_logits_that_are_not_finite_are_reported(is_random):
    with pytest.raises(GenerationError, match="not finite"):
        Sampler(3, "CPU").pick(np.float32([1, np.nan, 2]), 0, None, Decoding(is_random), 0.5)


def test_characters_are_streamed_whole(model):
    tokens = model.tokenizer.encode(TEXT).ids
    parts = list(filter(None, map(Detokenizer(model.tokenizer, []).add, tokens)))
    assert "".join(parts) == TEXT and {"日", "🙂"} <= set(parts) and len(parts) < len(tokens)
    cut = Detokenizer(model.tokenizer, [])
    assert "".join(map(cut.add, tokens[:-2])) + cut.rest() == TEXT[:-2] + "\ufffd"
    assert b"".join(bytes_of(model.tokenizer, token) for token in tokens) == TEXT.encode()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "the prompt is empty"),
        ([5] * 321, {}, "321 tokens, and the context 320"),
        ([5, 288], {}, "there is no token 288"),
        ("a\udcff", {}, "not valid Unicode"),
        ("a", {"temperature": -1}, "temperature must be"),
        ("a", {"top_k": 0}, "top_k must be"),
        ("a", {"top_p": 0}, "top_p must be"),
        ("a", {"min_p": 2}, "min_p must be"),
        ("a", {"repetition_penalty": 0}, "penalty must be"),
        ("a", {"max_tokens": -1}, "max_tokens must be"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"presence_penalty": 3}, "presence_penalty must be"),
        ("a", {"logit_bias": {288: 1}}, "there is no token 288"),
        ("a", {"logprobs": 21}, "logprobs must be"),
        ("a", {"stop": ["a", ""]}, "stop must be"),
        ("a", {"response_format": {"type": "yaml"}}, "response_format is"),
        pytest.param("a" * 300_000, {}, "300,000 characters", id="long"),
    ],
)
def test_bad_requests_raise_at_once(model, prompt, options, message):
    with pytest.raises(GenerationError, match=message):
        model.stream(prompt, **options)


def test_a_chat_prompt_is_transformers(saved, model):
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(saved[0] / "tokenizer.json"), eos_token="<|end|>"
    )
    want = theirs.apply_chat_template(
        HELLO, chat_template=tiny_models.TEMPLATE, add_generation_prompt=True
    )
    assert model.chat_prompt(HELLO) == want["input_ids"]
    assert "{{ 1 + 1 }}" in model.tokenizer.decode(model.chat_prompt(HELLO))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "took"),
        ("{{ 'a' * 10**10 }}", "larger than"),
        (DOUBLING, "larger than"),
        ("{{ 9 ** (9 ** 9) }}", "larger than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for %}", "the chat template of .* failed"),
    ],
)
def test_a_template_runs_in_the_sandbox(template, message, tmp_path, monkeypatch):
    monkeypatch.setattr(templates, "MOST_SECONDS", 0.2)
    tiny_models.save(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(GenerationError, match=message):
        llm.load(tmp_path).chat(HELLO)


def test_the_command_generate(saved, model, capsys):
    options = {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "seed": 3, "max_tokens": 9}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert main(["generate", str(saved[0]), "the cat", *flags]) == 0
    out, err = capsys.readouterr()
    assert out == model.generate("the cat", **options) + "\n" and "tokens/s" in err


def test_the_command_chat(saved, model, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffthe cat\r\n\nsat\n" + "mats " * 70))
    assert main(["chat", str(saved[0]), "--system=on", "--max-tokens=5", "--context=150"]) == 0
    messages, replies = [{"role": "system", "content": "on"}], ""
    for line in ("the cat", "sat"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": model.chat(messages, max_tokens=5)})
        replies += messages[-1]["content"] + "\n"
    out, err = capsys.readouterr()
    assert out.startswith(replies) and err.count("the earliest turns") == 1


def test_a_model_without_a_template_cannot_chat(tmp_path, capsys):
    tiny_models.save(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({}))
    assert main(["chat", str(tmp_path)]) == 1
    assert capsys.readouterr().err.endswith("has no chat template: use generate\n")
