"""Builds a tokenizer from a folder as transformers does: tokenizer.json, and then what its class,
tokenizer_config.json, special_tokens_map.json and added_tokens.json change in it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from weftgrad.llm import splitting, transformers_keys
from weftgrad.llm.families import Family
from weftgrad.llm.fields import Fields
from weftgrad.llm.hub import Files, text_of
from weftgrad.support.extras import optional
from weftgrad.support.reading import fault

_END = "<|endoftext|>"
_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_ROBERTA = _LLAMA | {"cls_token": "<s>", "sep_token": "</s>"}
_ROBERTA |= {"pad_token": "<pad>", "mask_token": "<mask>"}
_INFILLING = {
    f"{x}_token": f"{splitting.SPACE}<{x[:3].upper()}>"
    for x in ("prefix", "middle", "suffix", "eot")
}
# The classes, and the special tokens that each has unless the files say otherwise.
_CLASSES: dict[str, dict[str, str]] = {
    "PreTrainedTokenizer": {},
    "TokenizersBackend": {},
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "Qwen2Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "LlamaTokenizer": _LLAMA,
    "CodeLlamaTokenizer": _LLAMA | _INFILLING,
    "GemmaTokenizer": {f"{x}_token": f"<{x}>" for x in ("bos", "eos", "unk", "pad", "mask")},
    "BertTokenizer": {f"{x}_token": f"[{x.upper()}]" for x in ("unk", "sep", "pad", "cls", "mask")},
    "RobertaTokenizer": _ROBERTA,
    "XLMRobertaTokenizer": _ROBERTA,
}
_MODELS = {"BertTokenizer": "WordPiece", "XLMRobertaTokenizer": "Unigram"}
_AROUND = {  # The tokens that a class puts before and after a text, whatever the file says.
    "CodeLlamaTokenizer": ("bos_token",),
    **dict.fromkeys(["BertTokenizer", "RobertaTokenizer"], ("cls_token", "sep_token")),
    "XLMRobertaTokenizer": ("bos_token", "eos_token"),
}
_ROLES = [f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKEN_OPTIONS = "single_word", "lstrip", "rstrip", "normalized", "special"


def read_tokenizer(
    files: Files, config: Fields, family: Family
) -> tuple[Any, dict[str, str], str | None]:
    """A `tokenizers.Tokenizer`, its special tokens by role, and its chat template."""
    tokenizer = _parsed(files.need("tokenizer.json"))
    about = files.fields("tokenizer_config.json")
    about.check(
        transformers_keys.TOKENIZER, *[transformers_keys.WORD_PIECE] * family.style.is_encoder
    )
    kind = _class_of(tokenizer, about, config, family)
    if type(tokenizer.model).__name__ == "BPE":
        _apply_class(tokenizer, kind, about)
    elif kind == "BertTokenizer":
        tokenizer.normalizer = _bert_normalizer(about)
    elif not family.style.is_encoder:  # transformers cleans up only after the other kinds of model.
        about.require("clean_up_tokenization_spaces", False)
    tokenizer.encode_special_tokens = about.get("split_special_tokens", bool, False)

    settings = {**_CLASSES[kind], **about.values}
    is_older = about.raw("added_tokens_decoder") is None  # It replaced the two other files.
    if is_older:
        (more := files.fields("special_tokens_map.json")).check(transformers_keys.TOKENIZER)
        settings |= more.values
    named, unnamed = _special_tokens(Fields(settings, about.name))
    specials = [*named.values(), *unnamed]
    added = _older_tokens(files, tokenizer, specials) if is_older else _added_tokens(about)
    _add(tokenizer, added, specials, files.name)
    if around := {role: named[role].content for role in _AROUND.get(kind, ()) if role in named}:
        first, *last = around
        marks = [
            {"id": role, "ids": [tokenizer.token_to_id(x)], "tokens": [x]}
            for role, x in around.items()
        ]
        processors = optional("tokenizers").processors
        tokenizer.post_processor = processors.TemplateProcessing([first, "$A", *last], None, marks)
    return tokenizer, {role: x.content for role, x in named.items()}, _chat_template(files, about)


def _parsed(path: Path) -> Any:
    text, tokenizers = text_of(path), optional("tokenizers")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # It raises nothing narrower.
        raise fault(path, error) from None
    tokenizer.no_truncation()  # Left over from training, these would change a prompt silently.
    tokenizer.no_padding()
    return tokenizer


# ---- Classes ----


def _class_of(tokenizer: Any, about: Fields, config: Fields, family: Family) -> str:
    """AutoTokenizer's choice."""
    source = about if about.raw("tokenizer_class") else config
    kind = source.get("tokenizer_class", str, family.tokenizer).removesuffix("Fast")
    if family.overrules_tokenizer:
        return family.tokenizer
    is_mislabelled = _MODELS.get(kind) not in (None, type(tokenizer.model).__name__)
    if kind not in _CLASSES or (is_mislabelled and source.raw("tokenizer_class")):
        raise source.unsupported("tokenizer_class")
    if kind in ("LlamaTokenizer", "GemmaTokenizer"):
        is_mislabelled = "ByteLevel" in repr(tokenizer.pre_tokenizer)
    return "TokenizersBackend" if is_mislabelled else kind


def _apply_class(tokenizer: Any, kind: str, about: Fields) -> None:
    """A class takes the vocabulary and the post-processor from the file, and sets the rest."""
    if not _CLASSES[kind]:
        return
    t, is_llama = optional("tokenizers"), kind.endswith("LlamaTokenizer")
    adds_space, model = about.get("add_prefix_space", bool, is_llama), tokenizer.model
    model.dropout, model.ignore_merges, model.byte_fallback = None, False, is_llama
    tokenizer.normalizer = t.normalizers.NFC() if kind == "Qwen2Tokenizer" else None
    if kind == "GemmaTokenizer":
        model.byte_fallback, tokenizer.decoder = True, splitting.sentence_piece_decoder(False)
        tokenizer.normalizer = t.normalizers.Replace(" ", splitting.SPACE)
        tokenizer.pre_tokenizer = None
        return
    if is_llama:
        is_legacy = kind == "LlamaTokenizer" and about.get("legacy", bool, False)
        where = ("always" if is_legacy else "first") if adds_space else "never"
        tokenizer.pre_tokenizer = t.pre_tokenizers.Metaspace(prepend_scheme=where, split=False)
        tokenizer.decoder = splitting.sentence_piece_decoder(adds_space)
        return
    words = splitting.QWEN if kind == "Qwen2Tokenizer" else splitting.GPT2
    # SmolLM was trained on single digits, as its file says. transformers 5 loses that step.
    if words is splitting.GPT2 and "individual_digits=True" in repr(tokenizer.pre_tokenizer):
        words = splitting.SMOLLM
    tokenizer.pre_tokenizer = words.pre_tokenizer(adds_space)
    tokenizer.decoder = t.decoders.ByteLevel()


def _bert_normalizer(about: Fields) -> Any:
    is_lowercased = about.get("do_lower_case", bool, True)
    return optional("tokenizers").normalizers.BertNormalizer(
        handle_chinese_chars=about.get("tokenize_chinese_chars", bool, True),
        strip_accents=about.get("strip_accents", bool, is_lowercased),
        lowercase=is_lowercased,
    )


# ---- Added and special tokens ----


def _token(given: Any, about: Fields, key: str, **overrides: bool) -> Any:
    """From its text, or from a dict of that and its options."""
    match {"content": given} if isinstance(given, str) else given:
        case {"content": str(text), **rest}:
            options = {x: rest[x] for x in _TOKEN_OPTIONS if rest.get(x) is not None} | overrides
            if all(type(option) is bool for option in options.values()):
                return optional("tokenizers").AddedToken(text, **options)
    raise about.invalid(key)


def _special_tokens(about: Fields) -> tuple[dict[str, Any], list[Any]]:
    """Those with a role, which a template can name, and the others."""
    roles = [*_ROLES, *(k for k in about.values if k.endswith("_token") and k not in _ROLES)]
    named = {
        role: _token(given, about, role, special=True)
        for role in roles
        if not isinstance(given := about.raw(role), bool | None)  # As add_bos_token is.
    }
    unnamed = []
    for key in (f"{x}_special_tokens" for x in ("extra", "additional", "model_specific")):
        if isinstance(given := about.raw(key), dict):
            named |= {role: _token(x, about, key, special=True) for role, x in given.items()}
        else:
            unnamed += [_token(x, about, key, special=True) for x in about.get(key, list, [])]
    return named, unnamed


def _added_tokens(about: Fields) -> dict[int, Any]:
    listed = about.get(key := "added_tokens_decoder", dict)
    if not all(number.isdecimal() and len(number) < 10 for number in listed):
        raise about.invalid(key)
    return {int(number): _token(given, about, key) for number, given in listed.items()}


def _older_tokens(files: Files, tokenizer: Any, specials: list[Any]) -> dict[int, Any]:
    listed, texts = files.fields("added_tokens.json"), {token.content for token in specials}
    added = {
        number: _token(text, listed, text, special=text in texts)
        for text in listed.values
        for number in listed.tokens(text)
    }
    return added | dict(tokenizer.get_added_tokens_decoder())


def _add(tokenizer: Any, added: dict[int, Any], specials: list[Any], name: str) -> None:
    """Tokens get the next free numbers, so they go in by the numbers that they should have."""
    for token in added.values():
        if any(token.content == special.content for special in specials):
            token.special = True
    new = {n: x.content for n, x in added.items() if tokenizer.token_to_id(x.content) is None}
    tokenizer.add_tokens([added[number] for number in sorted(added)])
    for number, text in new.items():
        if (given := tokenizer.token_to_id(text)) != number:
            raise fault(name, f"its added token {text!r:.60} is number {number}, not {given}")
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([token for token in specials if token.content not in known])


def _chat_template(files: Files, about: Fields) -> str | None:
    if path := files.find("chat_template.jinja"):
        return text_of(path)
    given = about.raw("chat_template")
    if isinstance(given, list) and all(isinstance(x, dict) for x in given):
        given = {str(x.get("name")): x.get("template") for x in given}
    if not isinstance(given := given.get("default") if type(given) is dict else given, str | None):
        raise about.invalid("chat_template")
    return given
