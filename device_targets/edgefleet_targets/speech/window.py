"""Writes down one window, always with the likeliest token that Whisper's rules allow.

The tokens are phrases between times: `<0.00> Good morning <1.20> <1.50> Come in <2.10> <end>`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from edgefleet_targets.sound.features import Samples
from edgefleet_targets.speech.network import Decoding
from edgefleet_targets.speech.spec import SpeechSpec, Tokens

TIMES_A_SECOND = 50
LEAST_LOOPS, LEAST_LOOPED = 4, 32  # In times, and in tokens.


@dataclass
class Phrase:
    start: float  # In seconds, from the window's start.
    tokens: list[int] = field(default_factory=list)
    end: float | None = None  # None if it runs past the window, or was cut off.


@dataclass(frozen=True)
class Written:
    phrases: list[Phrase]
    mean_logprob: float
    is_whole: bool  # The model ended it.

    @property
    def has_ended(self) -> bool:
        """Whether the model says that nothing follows its last phrase."""
        return self.is_whole and self.phrases[-1].end is not None


def write(
    spec: SpeechSpec, decoding: Decoding, opening: Sequence[int], advance: Callable[[], None]
) -> Written:
    special, given, total = spec.tokens, list(opening), 0.0
    tokens: list[int] = []
    for count in range(1, min(spec.context // 2, spec.context - len(opening)) + 1):
        advance()
        logprobs = _allowed(decoding.add(given), tokens, special)
        total += float(logprobs[token := int(logprobs.argmax())])
        if token == special.end:
            return Written(_phrases(tokens, special), total / count, is_whole=True)
        tokens.append(token)
        given = [token]
        if (kept := _without_loop(tokens, special)) is not None:
            return Written(_phrases(kept, special), total / count, is_whole=False)
    return Written(_phrases(tokens, special), total / max(len(tokens), 1), is_whole=False)


def log_softmax(logits: Samples) -> Samples:
    shifted = logits - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _allowed(logits: Samples, tokens: Sequence[int], special: Tokens) -> Samples:
    """Gives log probabilities, with none for a token that may not come next."""
    first, times = special.first_time, [it for it in tokens if it >= special.first_time]
    logits[list(special.suppressed)] = logits[special.end + 1 : first] = -np.inf
    if not tokens:  # The first phrase begins within a second.
        logits[:first] = logits[first + TIMES_A_SECOND + 1 :] = -np.inf
    elif tokens[-1] < first:
        logits[first : times[-1] + 1] = -np.inf
    elif len(times) % 2:  # A phrase has just begun.
        logits[first:] = -np.inf
    else:
        logits[: special.end] = logits[first : times[-1]] = -np.inf
    chances = np.exp(logits - logits.max())
    if chances[first:].sum() > chances[:first].max():  # A time's chance is spread over many.
        logits[:first] = -np.inf
    return log_softmax(logits)


def _without_loop(tokens: list[int], special: Tokens) -> list[int] | None:
    """If the text ends in the same run again and again, gives the tokens up to its first round."""
    places = [at for at, it in enumerate(tokens) if it < special.end]
    text = [tokens[at] for at in places]
    for period in range(1, len(text) // LEAST_LOOPS + 1):
        tail = text[-(length := max(LEAST_LOOPS * period, LEAST_LOOPED)) :]
        if len(tail) == length and tail[period:] == tail[:-period]:
            return tokens[: places[period - length]]
    return None


def _phrases(tokens: Sequence[int], special: Tokens) -> list[Phrase]:
    phrases: list[Phrase] = []
    for token in tokens:
        seconds = (token - special.first_time) / TIMES_A_SECOND
        if seconds < 0:
            phrases[-1].tokens.append(token)
        elif phrases and phrases[-1].end is None:
            phrases[-1].end = seconds
        else:
            phrases.append(Phrase(seconds))
    return phrases
