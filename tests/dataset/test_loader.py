import json
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jflaxit.dataset import ArrayDataset, DataLoader
from jflaxit.errors import CheckpointError, ConfigError, DataError

Pair = namedtuple("Pair", "x y")


class Noisy:
    """Sample i is i, plus a draw below 1."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return index + np.random.rand() / 2


KINDS = {
    "array": lambda n: np.arange(n),
    "list": lambda n: list(range(n)),
    "indexable": Noisy,
    "function": lambda n: lambda: (Noisy(n)[i] for i in range(n)),
    "iterable": lambda n: dict.fromkeys(range(n)).keys(),
    "generator": lambda n: (Noisy(n)[i] for i in range(n)),
}
kinds = st.sampled_from(list(KINDS))


def epoch(loader):
    return [batch.tolist() for batch in loader]


def ids(batches):
    return [int(value) for batch in batches for value in batch]


@given(kinds, st.integers(1, 40), st.integers(1, 9), st.booleans())
def test_an_epoch_gives_every_sample_once_and_keeps_the_short_batch(kind, count, size, shuffle):
    batches = epoch(DataLoader(KINDS[kind](count), batch_size=size, shuffle=shuffle, shuffle_buffer=7))
    assert (sorted(ids(batches)) if shuffle else ids(batches)) == list(range(count))
    assert [len(batch) for batch in batches] == [size] * (count // size) + [count % size] * (count % size > 0)


@pytest.mark.parametrize("kind", KINDS)
def test_drop_last_drops_only_the_short_batch(kind):
    assert ids(DataLoader(KINDS[kind](10), batch_size=4, drop_last=True)) == list(range(8))


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"generator"}))
def test_the_order_depends_on_the_seed_and_the_epoch_alone(kind):
    def run(seed):
        loader = DataLoader(KINDS[kind](30), batch_size=4, shuffle=True, seed=seed)
        np.random.rand()
        return epoch(loader), epoch(loader)

    first, second = run(0)
    assert run(0) == (first, second)
    assert ids(first) != ids(second) != ids(run(1)[0]) != ids(first)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("start", [0, 3, 8])
def test_seek_gives_the_bits_of_an_uninterrupted_pass(kind, start):
    def make():
        def add_noise(batch, key):
            return batch + jax.random.key_data(key)[0].item() % 100

        dataset = KINDS[kind](30)
        return DataLoader(dataset, batch_size=4, shuffle=True, shuffle_buffer=5, batch_transform=add_noise)

    number = 0 if kind == "generator" else 2
    straight, resumed = make(), make()
    expected = [epoch(straight) for _ in range(number + 1)][-1]
    resumed.seek(number, start)
    assert epoch(resumed) == expected[start:]


@pytest.mark.parametrize("kind", ["array", "function"])
def test_seeking_past_the_end_is_an_error(kind):
    loader = DataLoader(KINDS[kind](8), batch_size=4)
    loader.seek(0, 3)
    with pytest.raises(DataError, match="batch 3"):
        epoch(loader)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_saved_position_goes_on_after_the_last_batch_given(prefetch):
    def make(seed):
        return DataLoader(np.arange(20), batch_size=3, shuffle=True, seed=seed, prefetch=prefetch)

    loader, restored = make(5), make(0)
    epoch(loader)
    batches = iter(loader)
    next(batches), next(batches)
    restored.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert epoch(restored) == epoch(batches)
    assert epoch(restored) == epoch(loader)


def test_a_position_in_mid_epoch_is_refused_with_another_batch_size():
    loader = DataLoader(np.arange(20), batch_size=3)
    next(iter(loader))
    with pytest.raises(CheckpointError, match="'batch_size': 3"):
        DataLoader(np.arange(20), batch_size=4).load_state_dict(loader.state_dict())


@given(kinds, st.integers(1, 30), st.integers(1, 4), st.integers(1, 3))
def test_shards_are_the_parts_of_each_batch_and_take_equal_steps(kind, count, shards, each):
    def run(shard):
        return epoch(DataLoader(KINDS[kind](count), batch_size=shards * each, shuffle=True, shard=shard))

    parts = [run((index, shards)) for index in range(shards)]
    assert [ids(step) for step in zip(*parts, strict=True)] == [ids([batch]) for batch in run((0, 1))]


def test_the_transform_gets_another_key_for_each_epoch_batch_and_shard():
    keys = []
    for index in range(2):
        loader = DataLoader(
            np.arange(6),
            batch_size=2,
            shard=(index, 2),
            batch_transform=lambda _, key: jax.random.key_data(key),
        )
        keys += epoch(loader) + epoch(loader)
    assert len(set(map(tuple, keys))) == 12


def test_len_counts_batches_and_is_a_type_error_when_unknown():
    assert len(DataLoader(np.arange(10), batch_size=4)) == 3
    assert len(DataLoader(np.arange(10), batch_size=4, drop_last=True)) == 2
    for kind in ("function", "generator"):
        with pytest.raises(TypeError):
            len(DataLoader(KINDS[kind](10)))


def test_arrays_keep_their_structure_and_types():
    x, y = np.arange(12, dtype=np.float16).reshape(6, 2), jnp.arange(6)
    batch = next(iter(DataLoader({"z": Pair(x, y), "a": list("abcdef")}, batch_size=2)))
    assert list(batch) == ["z", "a"]
    assert (batch["z"].x.dtype, batch["z"].y.tolist(), batch["a"].tolist()) == (
        np.float16,
        [0, 1],
        ["a", "b"],
    )
    (only,) = next(iter(DataLoader(ArrayDataset(x), "jax", 2)))
    np.testing.assert_array_equal(only, x[:2])
    assert isinstance(next(iter(DataLoader(ArrayDataset(y, asnumpy=False))))[0], jax.Array)


def test_a_subclass_of_array_dataset_has_its_getitem_called():
    class Doubled(ArrayDataset):
        def __getitem__(self, index):
            return self.arrays[0][index] * 2

    assert epoch(DataLoader(Doubled(np.arange(3)), batch_size=3)) == [[0, 2, 4]]


def test_samples_are_stacked_field_by_field():
    sample = {
        "image": Image.new("L", (3, 2), 7),
        "tokens": [1, 2],
        "record": [[0.5], 1],
        "raw": b"a\0",
        "no": None,
    }
    batch = next(iter(DataLoader([sample] * 4, batch_size=4)))
    assert (batch["image"].shape, batch["tokens"].shape, batch["no"]) == ((4, 2, 3, 1), (4, 2), None)
    assert [field.shape for field in batch["record"]] == [(4, 1), (4,)]
    assert batch["raw"][0] == b"a\0"


def test_collate_fn_gets_the_samples_and_its_result_is_kept():
    loader = DataLoader([[1], [2, 3], [4]], batch_size=2, collate_fn=lambda samples: {"ragged": samples})
    assert list(loader) == [{"ragged": [[1], [2, 3]]}, {"ragged": [[4]]}]


@pytest.mark.parametrize("wrap", [list, iter])
def test_no_batch_size_takes_the_items_as_batches(wrap):
    batches = [(np.zeros((3, 2)), [0, 1, 2]), (np.ones((1, 2)), [3])]
    assert [y.tolist() for _, y in DataLoader(wrap(batches), batch_size=None)] == [[0, 1, 2], [3]]


def test_prefetch_puts_numbers_on_the_device_and_leaves_text():
    device = jax.devices()[-1]
    batches = list(DataLoader((np.arange(5), list("abcde")), batch_size=2, prefetch=2, device=device))
    assert [(x.tolist(), x.devices(), "".join(text)) for x, text in batches] == [
        ([0, 1], {device}, "ab"),
        ([2, 3], {device}, "cd"),
        ([4], {device}, "e"),
    ]


def test_a_jax_key_can_stand_for_the_seed():
    def run(**seeding):
        return epoch(DataLoader(np.arange(20), batch_size=20, shuffle=True, **seeding))

    assert run(generator=jax.random.key(3)) == run(generator=jax.random.PRNGKey(3)) == run(seed=3) != run()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"seed": -1}, "seed"),
        ({"num_workers": -2}, "num_workers"),
        ({"shard": (2, 2)}, "shard"),
        ({"shard": (0, 2), "batch_size": 3}, "multiple"),
        ({"backend": "torch"}, "jax, pytorch, tensorflow"),
        ({"shufle": True}, "shufle"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        DataLoader(np.arange(4), **options)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ((np.zeros(3), np.zeros(4)), r"\(3,\), \(4,\)"),
        ([np.zeros((5, 2)), np.zeros(5)], "as a tuple"),
        ([[1], [2, 3]], "differ in shape"),
        ([{"a": 1}, {"b": 1}], "different fields"),
        ([(1, 2), (1, None)], "None"),
        ("photos/", "ImageFolder"),
        (7, "not a dataset"),
        (None, "not a dataset"),
        ([], "is empty"),
        (lambda: iter(()), "is empty"),
    ],
)
def test_a_bad_dataset_is_explained(dataset, message):
    with pytest.raises(DataError, match=message):
        list(DataLoader(dataset, batch_size=2))


def test_drop_last_that_leaves_nothing_is_an_error():
    with pytest.raises(DataError, match="drop_last"):
        list(DataLoader(np.arange(3), batch_size=4, drop_last=True))
