"""Small language models with random weights, saved as transformers saves real ones."""

import json

import tokenizers
import torch
import transformers

TEXT = "the cat sat on 12345 mats, and it's there. Größe: 日本語 🙂\n"
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TOOL_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}<tool_call>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{{ eos_token }}"
    "{% endfor %}<|start|>assistant\n{% if enable_thinking is false %}quickly{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Köln"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
WORDS = 288
_LLAMA = {
    **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": WORDS},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 320},
}
_GPT2 = {"n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 320, "vocab_size": WORDS}
transformers.logging.disable_progress_bar()


def tokenizer():
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=WORDS,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=made.pre_tokenizer.alphabet(),
        show_progress=False,
    )
    made.train_from_iterator([TEXT[:40]], trainer)
    made.add_special_tokens([f"<|{i}|>" for i in range(WORDS - made.get_vocab_size())])
    return made


def save(folder, family="llama", dtype="float32", shard="1GB", **changes):
    """Gives the model in float32, with the weights that the folder has."""
    sizes = (_GPT2 if family == "gpt2" else _LLAMA) | {"bos_token_id": 0, "eos_token_id": 1}
    sizes |= {"pad_token_id": 1} if family in ("phi3", "smollm3") else {}
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():  # Biases and gains too, so that leaving one out shows.
        weight.add_(torch.randn_like(weight) * 0.2)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    tokenizer().save(str(folder / "tokenizer.json"))
    about = {"chat_template": TEMPLATE, "eos_token": {"__type": "AddedToken", "content": "<|end|>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(about))
    exact = {"dtype": "float32", "attn_implementation": "eager"}  # The others skip a soft cap.
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **exact)


def save_encoder(folder, family="bert", pooling=None, normalize=False):
    """With `pooling`, also the files that sentence-transformers adds."""
    sizes = {key: x for key, x in _LLAMA.items() if key != "num_key_value_heads"}
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes))
    for weight in model.eval().requires_grad_(False).parameters():
        weight.add_(torch.randn_like(weight) * 0.2)
    model.save_pretrained(folder)
    tokenizer().save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    if pooling:
        paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        modules = [{"type": f"sentence_transformers.models.{x}", "path": paths[x]} for x in paths]
        (folder / "modules.json").write_text(json.dumps(modules[: 2 + normalize]))
        (folder / "1_Pooling").mkdir()
        edit_json(folder / "1_Pooling/config.json", **pooling)
    return model


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
