"""Counts word errors. Case and punctuation are none, and neither is "7" for "seven"."""

import re
import unicodedata
from collections.abc import Sequence

_SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
fifteen sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = {word: str(it) for it, word in enumerate(_SMALL.split())}
_NUMBERS |= {word: str(10 * it) for it, word in enumerate(_TENS.split(), 2)}
# Thai, Lao, Tibetan, Myanmar, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = re.compile("([\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff])")


def words_of(text: str) -> list[str]:
    """In a script without spaces, each character counts as a word."""
    plain = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    spaced = "".join(it if unicodedata.category(it)[0] in "LMN" else " " for it in plain)
    return [_NUMBERS.get(it, it) for it in _UNSPACED.sub(r" \1 ", spaced).split()]


def word_errors(right: Sequence[str], heard: Sequence[str]) -> int:
    """The fewest words that must be changed, added or removed."""
    row = list(range(len(heard) + 1))
    for done, word in enumerate(right, 1):
        above, row = row, [done]
        for at, other in enumerate(heard):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]
