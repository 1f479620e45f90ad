"""Real language models against transformers. They are downloaded by name."""

import huggingface_hub
import pytest
import to_gguf
import torch
import transformers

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
