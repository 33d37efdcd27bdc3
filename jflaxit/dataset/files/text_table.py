"""Labelled texts from a table."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from jflaxit.dataset import copies
from jflaxit.dataset.files.base import TableDataset
from jflaxit.dataset.files.labels import class_ids, find_classes
from jflaxit.dataset.files.table import Column
from jflaxit.dataset.files.vectorizer import TextVectorizer

LONGEST_DEFAULT = 512


class TextTable(TableDataset):
    """Batches of `(word ids, class ids)`, both int32, from a file or DataFrame.

    The vocabulary comes from the training rows alone. `sequence_length` defaults to the length of their
    longest text, 512 words at most. `options` are those of `DataLoadersFactory`.
    """

    preprocessor: TextVectorizer

    def __init__(
        self,
        table: Any,
        text: Column = "text",
        label: Column = "label",
        max_tokens: int | None = 20_000,
        sequence_length: int | None = None,
        *,
        stop_words: Iterable[str] | None = None,
        class_names: Sequence[object] | None = None,
        valid: Any = None,
        test: Any = None,
        batch_size: int = 64,
        valid_size: float = 0.2,
        **options: Any,
    ) -> None:
        self.text, self.label, self._given_classes = text, label, class_names
        self.preprocessor = TextVectorizer(max_tokens, sequence_length, stop_words, unicode=True)
        root = table if isinstance(table, str | os.PathLike) else None
        super().__init__(table, valid, test, root, batch_size, valid_size=valid_size, **options)

    @property
    def vectorizer(self) -> TextVectorizer:
        return self.preprocessor

    @property
    def vocab_size(self) -> int:
        """The number of ids, and so of rows that an embedding needs."""
        return len(self.vectorizer.vocabulary)

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {**super().preprocessing, "column": self.text}

    def build_datasets(self) -> None:
        tables = self._read_tables([self.text, self.label])
        self.class_names = find_classes(tables["train"], self.label, self._given_classes)
        labels = {split: class_ids(table, self.label, self.class_names) for split, table in tables.items()}
        texts = {split: table.text(self.text) for split, table in tables.items()}
        count, main = len(labels["train"]), [texts["train"]]
        rows = self._hold_out(count, labels["train"], "valid" in tables, lambda: copies.in_table(count, main))
        training = [texts["train"][row] for row in rows["train"]]
        if not any(training):
            raise tables["train"].error(0, self.text, "the whole column is empty. Is text= the right one?")
        vectorizer = self.vectorizer.adapt(training)
        if vectorizer.sequence_length is None:
            vectorizer.sequence_length = min(vectorizer.longest(training), LONGEST_DEFAULT)
        self._set_arrays({split: (vectorizer(texts[split]), labels[split]) for split in tables}, rows)
