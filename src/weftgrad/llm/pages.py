"""Which sequence has which page of the KV cache, and which prefix each full page belongs to.

A full page never changes, so sequences that start alike share it. It is known by a digest of all
the tokens up to its end. One that nobody uses stays findable until its memory is needed.
"""

from __future__ import annotations

import hashlib
from array import array
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from weftgrad.ir.attention import PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass
class BlockTable:
    """One sequence's pages, in order, with the keys and values of its first `filled` tokens."""

    salt: bytes = b""  # Whatever besides the tokens those depend on.
    pages: list[int] = field(default_factory=list)
    filled: int = 0
    digests: list[bytes] = field(default_factory=list)

    def digest(self, tokens: list[int], number: int) -> bytes:
        while (done := len(self.digests)) <= number:
            own = array("i", tokens[done * PAGE_SIZE : (done + 1) * PAGE_SIZE]).tobytes()
            before = self.digests[-1] if done else self.salt
            self.digests.append(hashlib.sha256(before + own).digest())
        return self.digests[number]


class PagePool:
    """Counts each page's users. It knows nothing of the memory itself."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._empty = list(reversed(range(count)))  # A stack, so that few are ever touched.
        self._users = Counter[int]()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._idle = OrderedDict[int, None]()  # Findable and unused, the least recent first.

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def reuse(self, table: BlockTable, tokens: list[int]) -> int:
        """Takes on the pages that are known for what comes next. Gives how many tokens that saves.

        The last token is always left to run, since its output is wanted.
        """
        before = table.filled
        for number in range(table.filled // PAGE_SIZE, (len(tokens) - 1) // PAGE_SIZE):
            if (page := self._by_digest.get(table.digest(tokens, number))) is None:
                break
            self._users[page] += 1
            self._idle.pop(page, None)
            for own in table.pages[number : number + 1]:
                self._drop(own)
            table.pages[number : number + 1] = [page]
            table.filled = (number + 1) * PAGE_SIZE
        return table.filled - before

    def reserve(self, table: BlockTable, tokens: int) -> bool:
        """Gives it pages for so many tokens, if there are enough."""
        if (lacking := pages_for(tokens) - len(table.pages)) > self.available:
            return False
        for _ in range(lacking):
            if self._empty:
                page = self._empty.pop()
            else:
                page, _ = self._idle.popitem(last=False)
                del self._by_digest[self._digests.pop(page)]
            self._users[page] = 1
            table.pages.append(page)
        return True

    def publish(self, table: BlockTable, tokens: list[int], filled: int) -> None:
        """Notes that it now holds so many tokens, and makes the pages that are full findable."""
        for number in range(table.filled // PAGE_SIZE, filled // PAGE_SIZE):
            if (digest := table.digest(tokens, number)) not in self._by_digest:
                self._by_digest[digest] = table.pages[number]
                self._digests[table.pages[number]] = digest
        table.filled = filled

    def release(self, table: BlockTable) -> None:
        """The last page first, so that a prefix outlasts what follows it."""
        while table.pages:
            self._drop(table.pages.pop())
        table.filled = 0

    def _drop(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            del self._users[page]
            if page in self._digests:
                self._idle[page] = None
            else:
                self._empty.append(page)
