"""Real language models against transformers. They are downloaded by name."""

import json
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
import to_gguf
import torch
import transformers
from serving import serving
from support import check
from tiny_models import CITY

from weftgrad import llm

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Größe 12345 日本語 🙂 and then " * 20]


@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOL])
def test_greedy_output(name):
    ours, tokenizer = llm.load(name), transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    for prompt in PROMPTS:
        given = tokenizer(prompt, return_tensors="pt")
        assert ours.tokenizer.encode(prompt).ids == given.input_ids[0].tolist()
        want = theirs.generate(**given, max_new_tokens=60, do_sample=False)[
            0, given.input_ids.numel() :
        ]
        assert ours.generate(prompt, max_tokens=60) == tokenizer.decode(
            want, skip_special_tokens=True
        )


def test_chat_from_the_hub_and_from_gguf(tmp_path):
    messages = [{"role": "user", "content": "Name 3 planets. Größe? 日本語"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    want = theirs.generate(torch.tensor([given]), max_new_tokens=60, do_sample=False)[
        0, len(given) :
    ]
    folder = huggingface_hub.hf_hub_download(SMOL, "config.json").removesuffix("config.json")
    to_gguf.convert(folder, path := tmp_path / "model.gguf", "BF16")
    for model in map(llm.load, (SMOL, path)):
        assert model.chat_prompt(messages) == given
        assert model.chat(messages, max_tokens=60) == tokenizer.decode(
            want, skip_special_tokens=True
        )


def test_smollm2_is_served():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    questions = [f"Name {count} planets." for count in ("two", "three", "four", "all the")]
    with serving(SMOL) as server, ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda x: server.chat(x, max_tokens=30), questions))
        city = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        found = server.chat("What is the capital of Norway?", response_format=city)
    assert json.loads(found.choices[0].message.content) == {"city": "Oslo"}
    for question, answer in zip(questions, answers, strict=True):
        messages = [{"role": "user", "content": question}]
        given = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        want = theirs.generate(torch.tensor([given]), max_new_tokens=30)[0, len(given) :]
        assert answer.choices[0].message.content == tokenizer.decode(want, skip_special_tokens=True)


def test_minilm_is_served():
    """Its model card gives this recipe: the mean over the tokens, normalised."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    with serving(name) as server:
        answer = server.client.embeddings.create(model=name, input=PROMPTS)
    for text, got in zip(PROMPTS, answer.data, strict=True):
        mean = theirs(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        check(got.embedding, mean / mean.norm(), atol=1e-6)
