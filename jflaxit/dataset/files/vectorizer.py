"""Turn texts into padded rows of word ids."""

import dataclasses
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jflaxit.checks import checked_count
from jflaxit.errors import ConfigError, DataError

RESERVED = ("", "[UNK]")  # Padding is 0, an unknown word 1.
_PUNCTUATION = string.punctuation.encode()
_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
# No negations and no "but": they decide a review's sentiment.
_ENGLISH_STOP_WORDS = """
    a about am an and are as at be been being by did do does for from had has have he her here him his i
    if in into is it its me my of on or our she so than that the their them then there these they this
    those to us was we were which will with you your
"""


class _Characters(dict[int, str]):
    """A `str.translate` table that works out each character's fate when it first meets it."""

    def __missing__(self, code: int) -> str:
        character = result = chr(code)
        category = unicodedata.category(character)
        if category[0] == "P" or category == "Cf" or code == 0xFE0F:  # The last two are invisible.
            result = ""
        elif character.isspace():
            result = " "
        elif category == "So" or unicodedata.name(character, "").startswith(_WITHOUT_SPACES):
            result = f" {character} "
        self[code] = result
        return result


_CHARACTERS = _Characters()


@dataclasses.dataclass
class TextVectorizer:
    """Lowercases, strips punctuation, splits at spaces and looks words up, as Keras' TextVectorization does.

    Like Keras it knows only ASCII's letters, spaces and punctuation, unless `unicode` is set.
    `max_tokens` counts the two reserved ids. Without `sequence_length`, rows are as long as the longest text.
    `stop_words` is a list of words to drop, or "english".
    """

    max_tokens: int | None = None
    sequence_length: int | None = None
    stop_words: Iterable[str] | None = None
    unicode: bool = False
    vocabulary: Sequence[str] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = checked_count("max_tokens", self.max_tokens, len(RESERVED) + 1)
        if self.sequence_length is not None:
            self.sequence_length = checked_count("sequence_length", self.sequence_length, 1)
        if self.stop_words == "english":
            self.stop_words = _ENGLISH_STOP_WORDS.split()
        if isinstance(self.stop_words, str):
            raise ConfigError(f'stop_words must be "english" or a list of words, not {self.stop_words!r}.')
        self.stop_words = sorted(self.stop_words or ())
        self._dropped = {word for entry in self.stop_words for word in self._split(entry)}
        self._use(self.vocabulary)

    def adapt(self, texts: Iterable[str]) -> TextVectorizer:
        """Learn the vocabulary: the most frequent word first, ties in reverse alphabetical order."""
        counts = Counter(word for words in self._words(texts) for word in words)
        if not counts:
            raise DataError("The texts hold no words to learn a vocabulary from.")
        ranked = sorted(counts, key=lambda word: (counts[word], word), reverse=True)
        self._use([*RESERVED, *(word.decode() for word in ranked)][: self.max_tokens])
        return self

    def __call__(self, texts: Iterable[str]) -> np.ndarray:
        """int32 ids of shape (texts, sequence_length), cut or padded with 0 at the end."""
        if not self.vocabulary:
            raise ConfigError("This TextVectorizer has no vocabulary yet. Call adapt(training_texts) first.")
        rows = [[self._ids.get(w, 1) for w in words[: self.sequence_length]] for words in self._words(texts)]
        ids = np.zeros((len(rows), self.sequence_length or max(map(len, rows), default=0)), np.int32)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row)] = row
        return ids

    def longest(self, texts: Iterable[str]) -> int:
        """The number of words in the longest text."""
        return max(map(len, self._words(texts)), default=0)

    def _use(self, vocabulary: Sequence[str]) -> None:
        self.vocabulary = list(vocabulary)
        if self.vocabulary and tuple(self.vocabulary[:2]) != RESERVED:
            raise ConfigError(f"A vocabulary starts with {list(RESERVED)}, not {self.vocabulary[:2]}.")
        self._ids = {word.encode(): i for i, word in enumerate(self.vocabulary)}

    def _words(self, texts: Iterable[str]) -> Iterator[list[bytes]]:
        for index, text in enumerate([texts] if isinstance(texts, str) else texts):
            if not isinstance(text, str):
                raise DataError(f"Text {index} is {text!r}, not a string. Write a missing text as ''.")
            words = self._split(text)
            yield [word for word in words if word not in self._dropped] if self._dropped else words

    def _split(self, text: str) -> list[bytes]:
        if self.unicode and not text.isascii():
            text = unicodedata.normalize("NFKC", text).lower().translate(_CHARACTERS)
        # The methods of bytes touch ASCII alone, exactly as TensorFlow's string operations do.
        return text.encode(errors="replace").lower().translate(None, _PUNCTUATION).split()
