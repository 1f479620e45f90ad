"""The tokens of a folder's tokenizer, against AutoTokenizer's."""

import json

import pytest
import tiny_models
import tokenizers
import transformers
from tiny_models import edit_json

from weftgrad.errors import FormatError
from weftgrad.llm.families import FAMILIES
from weftgrad.llm.hub import Files
from weftgrad.llm.tokenizer_files import read_tokenizer

TEXTS = [
    tiny_models.TEXT,
    "a<|new|> a <s>a b</s> a<|endoftext|><|end|>e\N{COMBINING ACUTE ACCENT}",
    " a  12",
]
NEXT = tiny_models.WORDS
NEW = {"content": "<|new|>", "special": True}
END = "<|end|>"


def sentence_piece():
    """In the form that Llama 2's and TinyLlama's files have."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), "▁", "a", "▁a"]
    numbers = {token: number for number, token in enumerate(tokens)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, [("▁", "a")], byte_fallback=True))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    made.normalizer = tokenizers.normalizers.Sequence(steps)
    made.add_special_tokens([tokenizers.AddedToken(x, normalized=True) for x in tokens[:3]])
    return made


def read(folder, made, family="llama", special_tokens_map=None, added_tokens=None, **about):
    made.save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", model_type=family)
    edit_json(folder / "tokenizer_config.json", **about)
    for name, values in (
        ("special_tokens_map", special_tokens_map),
        ("added_tokens", added_tokens),
    ):
        if values:
            (folder / f"{name}.json").write_text(json.dumps(values))
    files = Files(str(folder))
    return read_tokenizer(files, files.fields("config.json"), FAMILIES[family])


def assert_agrees(folder, made, **settings):
    ours, specials, _ = read(folder, made, **settings)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert specials.items() >= theirs.special_tokens_map.items()
    assert specials.keys() & {"bos_token", "eos_token"} <= theirs.special_tokens_map.keys()
    for text in TEXTS:
        assert (tokens := ours.encode(text).ids) == theirs(text).input_ids
        assert ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"family": "gpt2"},
        {"family": "qwen2", "tokenizer_class": "LlamaTokenizerFast"},
        {"family": "qwen3", "add_prefix_space": True, "eos_token": END, "bos_token": None},
        {"family": "qwen3", "tokenizer_class": "PreTrainedTokenizerFast"},
        {"family": "qwen3_moe"},
        {"family": "smollm3"},
        {"family": "roberta", "add_prefix_space": True},
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
        {"tokenizer_class": "GPT2TokenizerFast", "bos_token": None, "unk_token": END},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": True},
        {"add_bos_token": True, "bos_token": "<s>", "add_prefix_space": True},
        {"split_special_tokens": True, "eos_token": "</s>"},
        {"eos_token": {"__type": "AddedToken", "content": "</s>", "rstrip": True}},
        {"added_tokens_decoder": {NEXT + 1: {"content": "<s>", "lstrip": True}, NEXT: NEW}},
        {"added_tokens_decoder": {1: {"content": END, "special": False}}},
        {"added_tokens_decoder": {}, "special_tokens_map": {"bos_token": "<s>"}},
        {"bos_token": END, "special_tokens_map": {"bos_token": "<s>", "eos_token": NEW}},
        {"special_tokens_map": {"additional_special_tokens": ["<|new|>"]}},
        {"added_tokens": {"<s>": NEXT + 1, "<|new|>": NEXT}, "bos_token": "<s>"},
        {"additional_special_tokens": ["<|new|>", "<s>"], "pad_token": "</s>"},
        {"extra_special_tokens": {"image_token": "<|new|>"}},
    ],
    ids=str,
)
def test_byte_level_tokens(settings, tmp_path):
    assert_agrees(tmp_path, tiny_models.tokenizer(), **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_prefix_space": None},
        {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False},
        {"tokenizer_class": "LlamaTokenizer", "family": "mistral", "legacy": False},
        {"tokenizer_class": "CodeLlamaTokenizer", "fill_token": None},
        {"tokenizer_class": "LlamaTokenizer", "family": "phi3"},
        {"tokenizer_class": "LlamaTokenizer", "family": "mixtral"},
        {"family": "gemma2"},
    ],
    ids=str,
)
def test_sentence_piece_tokens(settings, tmp_path):
    assert_agrees(tmp_path, sentence_piece(), **settings)


@pytest.mark.parametrize(
    "settings", [{}, {"do_lower_case": False}, {"strip_accents": False}], ids=str
)
def test_word_piece_tokens(settings, tmp_path):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "e", "G", "g", "##röße", "##roße"]
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece({x: n for n, x in enumerate(tokens)}))
    made.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    ours, *_ = read(tmp_path, made, "bert", **settings)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [ours.encode(text).ids for text in TEXTS] == theirs(TEXTS).input_ids


def test_single_digits_stay_single_in_gpt2s_class(tmp_path):
    made, cuts = tiny_models.tokenizer(), tokenizers.pre_tokenizers
    made.pre_tokenizer = cuts.Sequence([cuts.Digits(individual_digits=True), made.pre_tokenizer])
    ours, *_ = read(tmp_path, made, tokenizer_class="GPT2Tokenizer")
    assert ours.encode(tiny_models.TEXT).ids == made.encode(tiny_models.TEXT).ids


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer_class": "BertTokenizer"}, "tokenizer_class is 'BertTokenizer'"),
        ({"strip_accents": True}, "not known: strip_accents"),
        ({"fix_mistral_regex": True}, "fix_mistral_regex is True"),
        ({"added_tokens_decoder": {999: NEW}}, "number 999"),
        ({"added_tokens_decoder": {"a": NEW}}, "added_tokens_decoder cannot be"),
        ({"added_tokens": {"<s>": "a"}}, "<s> cannot be"),
        ({"eos_token": 3}, "eos_token cannot be 3"),
        ({"chat_template": 3}, "chat_template cannot be 3"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(settings, message, tmp_path):
    with pytest.raises(FormatError, match=message):
        read(tmp_path, tiny_models.tokenizer(), **settings)
