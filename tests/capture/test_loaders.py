"""An item's number is its index in the dataset, or negative. It is never another item's index."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    default_collate,
)

import ncd

COUNT = 23
# The first eight are equally long, and the first twelve have one label.
LENGTHS = [5] * 8 + [3 + index * 5 % 7 for index in range(8, COUNT)]


class Samples:
    """Any entry of a sample but its label says which one it is, by its first value."""

    def __init__(self, *keys):
        self.keys = keys

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        ids = [index + 100, *range(1, LENGTHS[index])]
        sample = {
            "ids": ids,
            "text": " ".join(map(str, ids)).ljust(40 + index),
            "image": torch.full((2, 3), index + 100.0),
        }
        return {key: sample[key] for key in self.keys} | {"label": index // 12}


def labels(rows):
    return torch.tensor([row["label"] for row in rows])


def tokens(rows):
    return [torch.tensor(row.get("ids") or [*map(int, row["text"].split())]) for row in rows]


def pad(rows):
    return pad_sequence(tokens(rows), batch_first=True), labels(rows)


def stack(rows):
    return torch.stack([row["image"] for row in rows]), labels(rows)


def popping(rows):
    popped = [row.pop("label") for row in rows]
    return pad_sequence(tokens(rows), batch_first=True), popped


def noisy(rows):
    images, classes = stack(rows)
    return images + torch.rand(images.shape) / 5, classes


def jittered(rows):
    return torch.stack([row["image"] + random.random() / 5 for row in rows]), labels(rows)


def joined(rows):
    starts = torch.tensor([0, *map(len, tokens(rows))]).cumsum(0)[:-1]
    return {"flat": torch.cat(tokens(rows)), "starts": starts}, labels(rows)


def after(change, collate):
    return lambda rows: collate(change(rows))


def by_length(rows):
    return sorted(rows, key=lambda row: -len(tokens([row])[0]))


def shuffled(rows):
    return random.sample(rows, len(rows))


def first_values(inputs):
    return inputs.flatten(1)[:, 0]


def record(loader, first=first_values):
    """The item numbers, and the indices that the rows themselves give."""
    acts = ncd.record(
        nn.Sequential(nn.Identity()),
        loader,
        "0",
        forward=lambda model, inputs: model(first(inputs).float()[:, None]),
        check_rows=False,
    )
    return acts.column("item"), acts["0"].values[:, 0].astype(int) - 100


@pytest.fixture(autouse=True)
def _seed_python():
    random.seed(0)


@pytest.mark.parametrize("size", [2, 4, 5, 23])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("key", "collate", "first"),
    [
        ("ids", pad, first_values),
        ("text", pad, first_values),
        ("text", popping, first_values),
        ("image", noisy, first_values),
        ("image", jittered, first_values),
        ("ids", lambda rows: (pad(rows)[0].T, labels(rows)), lambda x: x[0]),
        ("text", lambda rows: (pad(rows)[0].T, labels(rows)), lambda x: x[0]),
        ("text", joined, lambda x: x["flat"][x["starts"]]),
        ("text", lambda rows: ([tokens(rows)], labels(rows)), lambda x: pad_sequence(x[0])[0]),
        (
            "text",
            lambda rows: (pack_sequence(tokens(rows), enforce_sorted=False), labels(rows)),
            lambda x: x.data[x.unsorted_indices],
        ),
        # These move their samples, whose values are still in the batch.
        ("ids", after(by_length, pad), first_values),
        ("image", after(shuffled, stack), first_values),
        ("image", after(lambda rows: rows[::-1], stack), first_values),
    ],
)
def test_true_indices_are_kept_or_recovered(key, collate, first, size, shuffle):
    items, true = record(DataLoader(Samples(key), size, shuffle, collate_fn=collate), first)
    assert items.tolist() == true.tolist()
    assert sorted(items) == list(range(COUNT))


@pytest.mark.parametrize("size", [2, 3, 4, 23])
@pytest.mark.parametrize(
    ("key", "collate"),
    [
        ("text", after(by_length, pad)),
        ("text", after(shuffled, pad)),
        ("text", after(lambda rows: random.Random().sample(rows, len(rows)), pad)),
        ("text", after(lambda rows: rows[::-1], pad)),
        ("text", after(lambda rows: sorted(rows, key=lambda row: -row["label"]), pad)),
        ("image", after(shuffled, noisy)),
        ("image", after(lambda rows: sorted(rows, key=lambda row: -row["image"].sum()), noisy)),
        ("image", after(lambda rows: rows[1:] or rows, stack)),
        ("image", after(lambda rows: rows * 2, stack)),
    ],
)
def test_indices_that_cannot_be_recovered_are_negative(key, collate, size):
    items, true = record(DataLoader(Samples(key), size, collate_fn=collate))
    assert items[items >= 0].tolist() == true[items >= 0].tolist()
    assert len(set(items)) == len(items)


def test_a_sort_by_tokens_is_found_though_it_pads_with_ones_and_starts_with_ties():
    def collate(rows):
        return pad_sequence(tokens(by_length(rows)), True, padding_value=1), [0] * len(rows)

    items, true = record(DataLoader(Samples("text"), 4, collate_fn=collate))
    assert items[items >= 0].tolist() == true[items >= 0].tolist() == list(range(8))


def test_hugging_face_collators_keep_true_indices():
    import transformers as hf

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(5, 130))]
    tokenizer = hf.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})
    data = [
        {"input_ids": [2, *range(10 + index, 20 + index + length), 3], "index": index}
        for index, length in enumerate(LENGTHS)
    ]
    for side, collate in (
        ("right", hf.DataCollatorWithPadding(tokenizer)),
        ("left", hf.DataCollatorWithPadding(tokenizer)),
        ("right", hf.DataCollatorForLanguageModeling(tokenizer)),
    ):
        tokenizer.padding_side = side

        def batch(rows, collate=collate):
            indices = [row.pop("index") + 100 for row in rows]
            return (torch.tensor(indices), dict(collate(rows))), [0] * len(rows)

        loader = DataLoader([dict(row) for row in data], 4, collate_fn=batch)
        assert record(loader, lambda inputs: inputs[0])[0].tolist() == list(range(COUNT))


def test_the_trials_are_few_and_change_no_random_draw():
    calls = []

    def collate(rows):
        calls.append(rows)
        images, classes = noisy(rows)
        return images + (random.random() + np.random.rand()) / 5, classes

    loader, results = DataLoader(Samples("image"), 2, collate_fn=collate), []
    for run in (
        lambda: torch.cat([x.flatten(1) for x, _ in loader]),
        lambda: ncd.record(nn.Sequential(nn.Flatten()), loader, "0", check_rows=False)["0"],
    ):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        results.append(run())
    np.testing.assert_array_equal(*results)
    assert len(calls) == 2 * len(loader) + 3


def sorting(rows):
    return pad(by_length(rows))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_keep_their_order_and_the_loader_is_left_alone():
    options = {"num_workers": 2, "persistent_workers": True, "in_order": False}
    loader = DataLoader(Samples("ids"), 4, True, collate_fn=sorting, **options)
    before = dict(vars(loader))
    items, true = record(loader)
    assert items.tolist() == true.tolist()
    assert vars(loader) == before


def test_a_dataset_that_makes_its_own_batches():
    data = TensorDataset(torch.arange(100.0, 110)[:, None], torch.zeros(10))
    sampler = BatchSampler(RandomSampler(data), 4, drop_last=False)
    items, true = record(DataLoader(data, None, sampler=sampler))
    assert items.tolist() == true.tolist()


def test_keys_that_are_not_indices_and_loaders_of_their_own_kind_count_up():
    class Shifting(DataLoader):
        def __iter__(self):
            return ((x + 1, y) for x, y in super().__iter__())

    data = {name: (torch.tensor([100.0 + at]), 0) for at, name in enumerate("abc")}
    for loader, first in (
        (DataLoader(data, 2, sampler="abc"), 0),
        (Shifting([*data.values()], 2), 1),
    ):
        items, true = record(loader)
        assert items.tolist() == (true - first).tolist() == [0, 1, 2]


def test_a_sample_that_is_replaced_has_no_index():
    data = [None if index == 5 else (torch.tensor([100.0 + index]), 0) for index in range(8)]
    loader = DataLoader(
        data, 4, collate_fn=lambda rows: default_collate([r or data[0] for r in rows])
    )
    assert record(loader)[0].tolist() == [0, 1, 2, 3, -5, -6, -7, -8]


class Stream(IterableDataset):
    def __iter__(self):
        return ((torch.tensor([100.0 + index]), 0) for index in range(COUNT))


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("iterable", [False, True])
def test_one_process_records_all_of_a_loader_that_accelerate_prepared(processes, split, iterable):
    from accelerate.data_loader import prepare_data_loader, skip_first_batches

    loader = DataLoader(Stream(), 4) if iterable else DataLoader(list(Stream()), 4, shuffle=True)
    prepared = prepare_data_loader(loader, None, processes, 0, split_batches=split)
    items, true = record(prepared)
    assert items.tolist() == true.tolist()
    assert sorted(items) == list(range(COUNT))
    with pytest.raises(ncd.NcdError, match="skips its first batches"):
        record(skip_first_batches(prepared, 1))


def test_items_are_dataset_indices_or_marked_unknown():
    data = TensorDataset(torch.arange(8.0)[:, None], torch.zeros(8))
    buckets = DataLoader(data, batch_sampler=[[0, 2, 4, 6], [1, 3, 5, 7]])
    dropping = DataLoader(
        data,
        4,
        collate_fn=lambda rows: default_collate([r for r in rows if r[0] != 5]),
    )
    for loader, items in (
        (buckets, [0, 2, 4, 6, 1, 3, 5, 7]),
        (dropping, [0, 1, 2, 3, -5, -6, -7]),
    ):
        assert ncd.record(nn.Sequential(nn.ReLU()), loader, "0").samples["item"].tolist() == items
