"""Pre-tokenisation: how each family splits text into the words within which BPE merges."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from weftgrad.support.extras import optional

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # As SentencePiece writes it.
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SHORTENED = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_SHORTENED}|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"


@dataclass(frozen=True)
class Splitting:
    pattern: str | None = None  # GPT-2's is built into `tokenizers`.
    splits_digits_first: bool = False

    def pre_tokenizer(self, adds_space: bool = False) -> Any:
        t = optional("tokenizers")
        cuts = t.pre_tokenizers
        steps = [cuts.Digits(individual_digits=True)] if self.splits_digits_first else []
        if self.pattern:
            steps.append(cuts.Split(t.Regex(self.pattern), "isolated"))
        last = cuts.ByteLevel(add_prefix_space=adds_space, use_regex=not self.pattern)
        return cuts.Sequence([*steps, last])


GPT2 = Splitting()
SMOLLM = Splitting(splits_digits_first=True)
LLAMA3 = Splitting(rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}")
QWEN = Splitting(rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_BLANKS}")
TEKKEN = Splitting(rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_BLANKS}")  # Mistral's, since Nemo.
GPT4O = Splitting(rf"(?:{_CASED_WORDS}){_SHORTENED}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_BLANKS}")


def sentence_piece_decoder(adds_space: bool) -> Any:
    d = optional("tokenizers").decoders
    steps = [d.Replace(SPACE, " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", int(adds_space), 0)]
    return d.Sequence(steps)
