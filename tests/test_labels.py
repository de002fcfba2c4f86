from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ncd.core.errors import NcdError, NcdWarning
from ncd.labels import frame_count, from_intervals, from_mask, from_word_ids

X = -100


@pytest.mark.parametrize(
    ("subwords", "expected"),
    [("first", [X, 1, X, 0, X]), ("last", [X, X, 1, 0, X]), ("all", [X, 1, 1, 0, X])],
)
def test_subwords(subwords, expected):
    ids = [None, 0, 0, 1, None]
    labels = from_word_ids(ids, ["V", "N"], classes=["N", "V"], subwords=subwords)
    assert labels.dtype == np.int64
    assert labels.tolist() == expected


def test_a_batch_padded_on_either_side():
    labels = from_word_ids([[None, None, 0], [0, 1, None]], [np.array([4]), [-1, 5]])
    assert labels.tolist() == [[X, X, 4], [X, 5, X]]


def test_plain_word_ids_must_be_declared_truncated():
    with pytest.raises(NcdError, match=r"2 words, but 3 labels.*truncated=True"):
        from_word_ids([0, 1], [5, 6, 7])
    assert from_word_ids([0, 1], [5, 6, 7], truncated=True).tolist() == [5, 6]


@pytest.mark.parametrize(
    ("ids", "labels", "message"),
    [
        ([0, 1], [5], "2 words, but 1 labels"),
        ([0, 1, None, 0], [5, 6], "pair of texts"),
        ([[0], [0, 0]], [[1], [1]], "padding=True"),
        ([[0], [0]], [[1]], "2 sequences"),
        ([0], ["N"], "Pass `classes`"),
        ([0], [0.5], "neither"),
    ],
)
def test_mismatched_words_are_refused(ids, labels, message):
    with pytest.raises(NcdError, match=message):
        from_word_ids(ids, labels, truncated=True)


@pytest.mark.parametrize(("side", "expected"), [("right", [0, X, 1]), ("left", [48, 49, X])])
def test_a_real_tokenizers_output(side, expected):
    tokenizers = pytest.importorskip("tokenizers")
    model = tokenizers.models.WordPiece({"a": 0, "##b": 1, "?": 2}, unk_token="?")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.enable_truncation(3, direction=side)
    tokenizer.enable_padding(direction="left")
    texts = [["ab", *["a"] * 48, "ab"], ["a"]]

    class Batch(dict):
        encodings = tokenizer.encode_batch(texts, is_pretokenized=True)

        def word_ids(self, item):
            return self.encodings[item].word_ids

    batch = Batch(input_ids=[each.ids for each in Batch.encodings])
    assert from_word_ids(batch, [range(50), [7]]).tolist() == [expected, [X, X, 7]]
    with pytest.raises(NcdError, match="Sequence 1 has 1 words, but 3"):
        from_word_ids(batch, [range(50), [7, 8, 9]])


MARK = "\u200f"  # BERT's normaliser removes it


@pytest.fixture(scope="module")
def bert():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = pytest.importorskip("transformers").BertTokenizer(vocab=vocab)
    return lambda texts, split=True: tokenizer(texts, is_split_into_words=split, padding=True)


@pytest.mark.filterwarnings("error")
@given(st.lists(st.lists(st.sampled_from(["a", "b", MARK]), min_size=1), min_size=1, max_size=3))
def test_words_without_a_token_shift_no_label(bert, texts):
    # Each word's label is the id of its token.
    labels = [[{"a": 5, "b": 6, MARK: 9}[word] for word in text] for text in texts]
    expected = np.array((encoded := bert(texts))["input_ids"])
    expected[expected < 5] = X
    np.testing.assert_array_equal(from_word_ids(encoded, labels, words=texts), expected)
    plain = from_word_ids(encoded.word_ids(0), labels[0], words=texts[0])
    np.testing.assert_array_equal(plain, expected[0])


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([["a", "b", MARK]], [[X, 0, 1, X]]),
        ([[MARK, "b", MARK]], [[X, 1, X]]),
        ([[MARK]], [[X, X]]),
        ([["a", MARK], [MARK, "a", "b"]], [[X, 0, X, X], [X, 1, 2, X]]),
    ],
)
def test_a_last_word_without_a_token_is_a_warning_if_the_words_are_unknown(bert, texts, expected):
    with pytest.warns(NcdWarning, match="sequence 0 has no token.*`words`"):
        assert from_word_ids(bert(texts), [range(len(each)) for each in texts]).tolist() == expected


@pytest.mark.parametrize(
    ("texts", "labels", "words"),
    [
        ([["a", "b"]], [[0]], None),
        ([["a", "b"]], [[0, 1, 2, 3]], None),
        ([["a", "b"], ["a"]], [[0, 1, 2], [0, 1]], None),
        ([["a", "b"]], [[0, 1, 2]], [["a", "b"]]),
        ([["a", MARK]], [[0]], [["a", MARK]]),
        (["a b"], [[0, 1, 2]], None),
        (["a bb"], [[0, 1, 2]], [["a", "b", "b"]]),
    ],
)
def test_labels_that_are_not_one_per_word_are_refused(bert, texts, labels, words):
    with pytest.raises(NcdError, match=r"words`?, but \d labels"):
        from_word_ids(bert(texts, isinstance(texts[0], list)), labels, words=words)


def test_frames_take_the_label_at_their_centre():
    # The centres are at 12.5, 32.5, 52.5, 72.5 and 92.5 ms.
    spans = [(0.06, 0.11, "b"), (0, 0.03, "a"), (0.03, 0.04, "")]
    labels = from_intervals(spans, 5, stride=0.02, window=0.025, classes=["a", "b"])
    assert labels.tolist() == [0, X, X, 1, 1]
    assert from_intervals([(10, 11, 3)], 3, stride=0.5, offset=9.5).tolist() == [X, 3, 3]


@settings(max_examples=60)
@given(st.lists(st.integers(0, 300), min_size=2, max_size=20, unique=True), st.integers(1, 4))
def test_boundaries_fall_as_in_exact_arithmetic(ticks, step):
    ticks, frames = sorted(ticks), 300 // step + 1
    spans = list(zip(ticks, ticks[1:], range(len(ticks)), strict=False))
    centres = [Fraction(step * (2 * frame + 1), 2) for frame in range(frames)]
    expected = [next((n for a, b, n in spans if a <= at < b), X) for at in centres]
    seconds = [(a / 100, b * 0.01, n) for a, b, n in spans]
    assert from_intervals(seconds, frames, stride=step * 0.01).tolist() == expected


@pytest.mark.parametrize(
    ("spans", "stride", "message"),
    [
        ([(0, 0.5, 0), (0.4, 0.6, 1)], 0.02, "overlap"),
        ([(0, 16000, 0)], 0.02, "frames end at 1 s"),
        ([(0, 1, 0)], 320, "not in samples"),
        ([(0.5, 0.4, 0)], 0.02, "runs from"),
        ([(0, np.nan, 0)], 0.02, "runs from"),
        ([(0, 1)], 0.02, "start, end, label"),
        ([(0, 1, 0)], 0, "above 0"),
    ],
)
def test_bad_intervals_are_refused(spans, stride, message):
    with pytest.raises(NcdError, match=message):
        from_intervals(spans, 50, stride=stride)


@settings(max_examples=60)
@given(st.integers(0, 5000), st.integers(1, 400), st.integers(1, 500))
def test_frame_count_counts_whole_windows(samples, stride, window):
    expected = len(range(0, samples - window + 1, stride))
    assert frame_count(samples, stride=stride, window=window) == expected
    assert frame_count(samples / 16e3, stride=stride / 16e3, window=window / 16e3) == expected


def test_frame_count_refuses_mixed_units():
    with pytest.raises(NcdError, match="one unit"):
        frame_count(16000, stride=0.02, window=0.025)


def test_a_mask_is_sampled_at_cell_centres():
    mask = np.arange(54).reshape(1, 6, 9)
    assert from_mask(mask, (2, 3)).tolist() == [[[10, 13, 16], [37, 40, 43]]]
    assert from_mask([[[[-1, 255.0]]]], (1, 1, 4)).tolist() == [[[[X, X, 255, 255]]]]


@pytest.mark.parametrize(
    "mask", [np.zeros((4, 4)), np.zeros((1, 1, 4, 4)), np.full((1, 4, 4), 0.5)]
)
def test_bad_masks_are_refused(mask):
    with pytest.raises(NcdError, match="A mask"):
        from_mask(mask, (2, 2))
