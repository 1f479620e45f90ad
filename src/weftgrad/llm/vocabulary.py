"""Builds a tokenizer from the lists in a GGUF file's metadata."""

from __future__ import annotations

from typing import Any

from weftgrad.files.extras import optional
from weftgrad.files.reading import fault
from weftgrad.llm.checkpoint import Fields

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# How Llama 3 and Qwen cut text into words. They differ in how many digits go together.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,%d}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DIGITS = {"llama-bpe": 3, "llama3": 3, "qwen2": 1, "deepseek-r1-qwen": 1}
_ENDS = ("<|im_end|>", "<|eot_id|>", "<|endoftext|>")  # Files often name only one of them.


class Vocabulary:
    def __init__(self, metadata: Fields) -> None:
        self.fields = fields = Fields(metadata.values, metadata.name, "tokenizer.ggml.")
        self.tokens: list[str] = self.listed("tokens", str)
        self.kinds = fields.get("token_type", list, [_NORMAL] * len(self.tokens))
        if len(self.kinds) != len(self.tokens):
            raise fault(fields.name, "its tokens and their types differ in number")
        self.numbers = {token: number for number, token in enumerate(self.tokens)}
        self.library = optional("tokenizers")

    def listed(self, key: str, kind: type) -> list[Any]:
        if not set(map(type, items := self.fields.get(key, list))) <= {kind}:
            raise fault(self.fields.name, f"its {key} are not all of type {kind.__name__}")
        return items

    def special(self, role: str) -> int | None:
        number = self.fields.values.get(f"{self.fields.prefix}{role}_token_id")
        return number if type(number) is int and 0 <= number < len(self.tokens) else None

    def specials(self) -> dict[str, str]:
        found = {f"{role}_token": self.special(role) for role in ("bos", "eos")}
        return {key: self.tokens[number] for key, number in found.items() if number is not None}

    def stops(self) -> frozenset[int]:
        named = [
            n for n in map(self.numbers.get, _ENDS) if n is not None and self.kinds[n] == _CONTROL
        ]
        return frozenset(
            n for n in (*map(self.special, ("eos", "eot", "eom")), *named) if n is not None
        )

    def tokenizer(self) -> Any:
        t, fields, model = self.library, self.fields, self.fields.get("model", str)
        fields.require("model", "gpt2", "llama")
        tokenizer = self.byte_level() if model == "gpt2" else self.sentence_piece()
        tokenizer.add_tokens(
            [
                t.AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
                for token, kind in zip(self.tokens, self.kinds, strict=True)
                if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ]
        )
        by_default = model == "llama" or _DIGITS.get(fields.get("pre", str, "")) == 3
        if (
            fields.get("add_bos_token", bool, by_default)
            and (bos := self.special("bos")) is not None
        ):
            start = {"id": "bos", "ids": [bos], "tokens": [self.tokens[bos]]}
            tokenizer.post_processor = t.processors.TemplateProcessing("bos $A", None, [start])
        return tokenizer

    def pairs(self, merges: list[Any], **options: Any) -> Any:
        try:
            return self.library.Tokenizer(self.library.models.BPE(self.numbers, merges, **options))
        except Exception as error:  # It raises nothing narrower.
            raise fault(self.fields.name, f"its merges do not fit its tokens: {error}") from None

    def byte_level(self) -> Any:
        t, kind = self.library, self.fields.get("pre", str, "gpt-2")
        self.fields.require("pre", "gpt-2", "smollm", *_DIGITS)
        merges = [tuple(merge.split(" ")) for merge in self.listed("merges", str)]
        tokenizer, cuts = self.pairs(merges, ignore_merges=_DIGITS.get(kind) == 3), t.pre_tokenizers
        steps = [cuts.ByteLevel(add_prefix_space=False, use_regex=kind not in _DIGITS)]
        if kind in _DIGITS:
            steps.insert(0, cuts.Split(t.Regex(_WORDS % _DIGITS[kind]), "isolated"))
        elif kind == "smollm":
            steps.insert(0, cuts.Digits(individual_digits=True))
        if _DIGITS.get(kind) == 1:
            tokenizer.normalizer = t.normalizers.NFC()
        tokenizer.pre_tokenizer, tokenizer.decoder = cuts.Sequence(steps), t.decoders.ByteLevel()
        return tokenizer

    def sentence_piece(self) -> Any:
        """It joins whichever neighbours give the token with the best score. That ranks merges."""
        t, scores = self.library, self.listed("scores", float)
        if len(scores) != len(self.tokens):
            raise fault(self.fields.name, "its tokens and their scores differ in number")
        merges = [
            (token[:cut], token[cut:])
            for _, token, kind in sorted(
                zip(scores, self.tokens, self.kinds, strict=True), key=lambda x: -x[0]
            )
            if kind == _NORMAL
            for cut in range(1, min(len(token), 256))
            if token[:cut] in self.numbers and token[cut:] in self.numbers
        ]
        unknown = self.tokens[self.special("unknown") or 0] if self.tokens else None
        tokenizer = self.pairs(merges, byte_fallback=True, unk_token=unknown)
        spaces = int(self.fields.get("add_space_prefix", bool, True))
        changes = [t.normalizers.Prepend(" ")] * spaces + [t.normalizers.Replace(" ", _SPACE)]
        tokenizer.normalizer, d = t.normalizers.Sequence(changes), t.decoders
        back = [d.Replace(_SPACE, " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", spaces, 0)]
        tokenizer.decoder = d.Sequence(back)
        return tokenizer
