"""Builds a tokenizer from the lists in a GGUF file's metadata."""

from __future__ import annotations

from typing import Any, NamedTuple

from weftgrad.llm import gguf_keys, splitting
from weftgrad.llm.fields import Fields
from weftgrad.support.extras import optional
from weftgrad.support.reading import fault

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4


class _Family(NamedTuple):
    """What llama.cpp takes the key `pre` of a byte-level vocabulary to mean."""

    words: splitting.Splitting
    takes_whole_words: bool = False  # A word that is a token is not built from merges.
    adds_bos: bool = False


_FAMILIES = {
    "gpt-2": _Family(splitting.GPT2),
    "smollm": _Family(splitting.SMOLLM),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _Family(splitting.LLAMA3, True, True)),
    **dict.fromkeys(["smaug-bpe", "dbrx"], _Family(splitting.LLAMA3)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Family(splitting.QWEN)),
    "tekken": _Family(splitting.TEKKEN, True, True),
    "gpt-4o": _Family(splitting.GPT4O),
}
_UNSTRIPPED = "<unk>", "<s>", "<|endoftext|>"
_SENTENCE_PIECE_ROLES = {"unknown": 0, "bos": 1, "eos": 2}  # Unless the file numbers them.
_TEMPLATE_NAMES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_TEMPLATE_NAMES |= {"seperator": "sep", "mask": "mask"}  # The format spells it so.
# llama.cpp ends a text at all of these, whatever their type, since files often name only one.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "</s>"),
    *("<|end|>", "<|eot|>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "<turn|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
}
# And at these roles' tokens, which it looks for by name if the file does not number them.
_ENDING_ROLES = {
    **dict.fromkeys(["eos", "eot", "eom"], ()),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


class Vocabulary:
    """The tokens, types and special roles in GGUF's `tokenizer.ggml` keys."""

    def __init__(self, metadata: Fields) -> None:
        self.fields = fields = metadata.within("tokenizer.ggml.")
        fields.check(gguf_keys.TOKENIZER)
        fields.require("model", "gpt2", "llama")
        self.tokens: list[str] = self.listed("tokens", str)
        self.kinds = fields.get("token_type", list, [_NORMAL] * len(self.tokens))
        if len(self.kinds) != len(self.tokens):
            raise fault(fields.name, "its tokens and their types differ in number")
        self.numbers = {token: number for number, token in enumerate(self.tokens)}
        self.library = optional("tokenizers")
        is_byte_level = fields.get("model", str) == "gpt2"
        # Phi-3's tokenizer drops the space after its own markers. llama.cpp goes by the name.
        name = metadata.get("general.name", str, "").lower()
        self.strips_after_markers = "phi-3" in name or "phi3" in name
        self.family = self.family_of(metadata) if is_byte_level else None

    def family_of(self, metadata: Fields) -> _Family:
        """Early conversions lack the key. The wrong family's words would spoil every prompt."""
        self.fields.require("pre", *_FAMILIES)
        by_architecture = {"gpt2": "gpt-2", "qwen2": "qwen2", "qwen3": "qwen2", "qwen3moe": "qwen2"}
        evident = by_architecture.get(metadata.get("general.architecture", str, ""))
        if evident is None and "<|begin_of_text|>" in self.numbers:
            evident = "llama-bpe"
        return _FAMILIES[self.fields.get("pre", str, evident)]

    def listed(self, key: str, kind: type) -> list[Any]:
        if not set(map(type, items := self.fields.get(key, list))) <= {kind}:
            raise fault(self.fields.name, f"its {key} are not all of type {kind.__name__}")
        return items

    def special(self, role: str) -> int | None:
        usual = None if self.family else _SENTENCE_PIECE_ROLES.get(role)
        numbers = *self.fields.tokens(f"{role}_token_id"), usual
        return next((n for n in numbers if n is not None and 0 <= n < len(self.tokens)), None)

    def specials(self) -> dict[str, str]:
        found = {f"{name}_token": self.special(role) for role, name in _TEMPLATE_NAMES.items()}
        return {key: self.tokens[number] for key, number in found.items() if number is not None}

    def stops(self) -> frozenset[int]:
        found = [self.numbers.get(text) for text in _ENDS]
        for role, texts in _ENDING_ROLES.items():
            number = self.special(role)
            found += map(self.numbers.get, texts) if number is None else [number]
        return frozenset(number for number in found if number is not None)

    def start(self) -> int | None:
        """The token that goes before every prompt."""
        by_default = self.family is None or self.family.adds_bos
        return self.special("bos") if self.fields.get("add_bos_token", bool, by_default) else None

    def tokenizer(self) -> Any:
        t = self.library
        tokenizer = self.byte_level(self.family) if self.family else self.sentence_piece()
        ends = _ENDS - {"</s>"}  # Qwen has that as an ordinary token, which it was not trained on.
        kinds = (_CONTROL if x in ends else k for x, k in zip(self.tokens, self.kinds, strict=True))
        tokenizer.add_tokens(
            [
                t.AddedToken(
                    token,
                    special=kind != _USER_DEFINED,
                    normalized=False,
                    rstrip=self.strips_after_markers and token not in _UNSTRIPPED,
                )
                for token, kind in zip(self.tokens, kinds, strict=True)
                if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ]
        )
        end = self.special("eos") if self.fields.get("add_eos_token", bool, False) else None
        around = {role: n for role, n in (("bos", self.start()), ("eos", end)) if n is not None}
        tokenizer.post_processor = t.processors.TemplateProcessing(
            "bos " * ("bos" in around) + "$A" + " eos" * ("eos" in around),
            None,
            [{"id": role, "ids": [n], "tokens": [self.tokens[n]]} for role, n in around.items()],
        )
        return tokenizer

    def pairs(self, merges: list[Any], **options: Any) -> Any:
        try:
            return self.library.Tokenizer(self.library.models.BPE(self.numbers, merges, **options))
        except Exception as error:  # It raises nothing narrower.
            raise fault(self.fields.name, f"its merges do not fit its tokens: {error}") from None

    def byte_level(self, family: _Family) -> Any:
        t = self.library
        self.fields.require("metaspace.prepend_scheme", "never")
        merges = [tuple(merge.split(" ")) for merge in self.listed("merges", str)]
        tokenizer = self.pairs(merges, ignore_merges=family.takes_whole_words)
        if self.fields.get("normalizer.nfc", bool, family.words is splitting.QWEN):
            tokenizer.normalizer = t.normalizers.NFC()
        tokenizer.pre_tokenizer = family.words.pre_tokenizer()
        tokenizer.decoder = t.decoders.ByteLevel()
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
        self.fields.require("normalizer.nfc", False)
        adds_space = self.fields.get("add_space_prefix", bool, True)
        changes = [t.normalizers.Prepend(" ")] * adds_space
        changes.append(t.normalizers.Replace(" ", splitting.SPACE))
        tokenizer.normalizer = t.normalizers.Sequence(changes)
        tokenizer.decoder = splitting.sentence_piece_decoder(adds_space)
        return tokenizer
