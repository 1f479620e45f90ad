"""From tokens to text as they come: whole characters, and a watch for stop strings and markers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

LEAD_IN = 4  # Tokens. A character has up to four bytes, and a token's space depends on its place.
LONGEST_WAIT = 32  # Tokens. So many that never end a character are not UTF-8 at all.
BROKEN = "\N{REPLACEMENT CHARACTER}"  # What a part of a character decodes to.

# A byte-level vocabulary spells printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(n): byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 0x100)}


class Detokenizer:
    """Gives each token's text, after a prompt. One that ends within a character waits for more."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._decode, self._waiting = tokenizer.decode, list[int]()
        # The prompt's last tokens, from a character's start: a stray byte spoils those after it.
        tails = [list(prompt[-count:]) for count in range(LEAD_IN, 2 * LEAD_IN)]
        self._shown = next((x for x in tails if not self._decode(x).startswith(BROKEN)), tails[0])

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text = self._added()
        is_whole = text and (not text.endswith(BROKEN) or len(self._waiting) >= LONGEST_WAIT)
        if not is_whole:
            return ""
        self._shown, self._waiting = self._waiting, []
        return text

    def rest(self) -> str:
        text, self._waiting = self._added() if self._waiting else "", []
        return text

    def _added(self) -> str:
        before, after = self._decode(self._shown), self._decode(self._shown + self._waiting)
        return str(
            after[len(before) :] if after.startswith(before) else self._decode(self._waiting)
        )


def bytes_of(tokenizer: Any, token: int) -> bytes:
    """What a token stands for within a text, even if that is only part of a character."""
    spelled = tokenizer.id_to_token(token) or ""
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", spelled):
        return bytes.fromhex(byte[1])
    once, twice = (tokenizer.decode([token] * n, skip_special_tokens=False) for n in (1, 2))
    if BROKEN in once and {*spelled} <= _BYTES.keys():
        return bytes(map(_BYTES.__getitem__, spelled))
    return str(twice[len(once) :]).encode()  # The first of a text may lose its leading space.


class Scanner:
    """Looks for any of some markers in a stream of text, and holds back what may begin one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers, self.held = markers, ""

    def add(self, text: str) -> tuple[str, str | None, str]:
        """Gives the text that is free of them, and if one was found, that and what follows it."""
        text, self.held = self.held + text, ""
        if found := [(text.find(x), x) for x in self._markers if x in text]:
            return text.partition(min(found)[1])
        first = max(len(text) - max(map(len, self._markers), default=0), 0)
        for at in range(first, len(text)):
            if any(marker.startswith(text[at:]) for marker in self._markers):
                text, self.held = text[:at], text[at:]
                break
        return text, None, ""
