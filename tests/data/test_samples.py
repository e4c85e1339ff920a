import json
import random
from collections import Counter
from itertools import accumulate, chain, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.config.data import DataSettings
from plait.data.order import Mixture, Permutation
from plait.data.packing import pack
from plait.data.prepare import PreparedData
from plait.errors import PlaitError
from tests.data.fixtures import documents, prepared, token_rows, write_jsonl


def split(sample):
    """A sample's documents, as ids and labels."""
    assert sample.input_ids.dtype == sample.labels.dtype == np.int64
    assert len(sample.input_ids) == len(sample.labels) == sum(sample.lengths)
    edges = pairwise(accumulate(sample.lengths, initial=0))
    return [(sample.input_ids[a:b].tolist(), sample.labels[a:b].tolist()) for a, b in edges]


def predictions(found):
    """Each target, with the token from which it is predicted."""
    pairs = (pair for ids, labels in found for pair in zip(ids, labels[1:], strict=False))
    return Counter(pair for pair in pairs if pair[1] != -100)


def first_ids(samples, indices):
    return [int(samples[index].input_ids[0]) for index in indices]


def test_without_shuffling_or_packing_sample_i_is_row_i(tmp_path, bare_model):
    rows = [
        {"input_ids": [1, 2, 3], "labels": [-100, 7, 3]},
        {"input_ids": [4, 5], "labels": [-100, -100]},
        {"text": ""},
        {"input_ids": [6, 7, 8, 9, 10, 11]},
    ]
    notices = []
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    samples = prepared(bare_model, path, seq_len=4, shuffle=False, packing=False, notices=notices).train()
    expected = [([1, 2, 3], [-100, 7, 3]), ([4, 5], [-100, -100]), ([0], [-100]), ([6, 7, 8, 9], [6, 7, 8, 9])]
    assert len(samples) == 4
    assert [split(samples[index]) for index in range(8)] == [[row] for row in expected] * 2
    truncated = "rows longer than --seq-len 4, truncated: 1 (they lose 2 trained tokens)"
    assert f"{path}: {truncated} (first: {path}, line 4)" in notices


@pytest.mark.parametrize(("shuffle", "packing"), [(True, True), (False, True), (True, False)])
@pytest.mark.parametrize("seq_len", [2, 16])
def test_each_epoch_trains_every_target_once_and_splits_no_row_that_fits(
    tmp_path, bare_model, shuffle, packing, seq_len
):
    rows = token_rows([2, 15, 16, 17, 31, 32, 100, 5, 9, 3, 50])
    for row in rows[::2]:
        row["labels"] = [-100 if 120 < token < 170 or token % 3 == 0 else token + 1 for token in row["input_ids"]]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    samples = prepared(bare_model, path, seq_len=seq_len, shuffle=shuffle, packing=packing).train()
    for epoch in (0, 3):
        taken = [samples[epoch * len(samples) + index] for index in range(len(samples))]
        found = [document for sample in taken for document in split(sample)]
        assert all(1 <= len(sample.input_ids) <= seq_len for sample in taken)
        assert predictions(found) == predictions(documents(bare_model, path))
        assert all(row in found for row in documents(bare_model, path) if len(row[0]) <= seq_len)


def test_a_long_reply_is_truncated_and_counted_but_never_split(tmp_path, model):
    rows = [{"prompt": "1 2", "completion": "3" * 20}, {"prompt": "4" * 20, "completion": "5"}]
    path, notices = write_jsonl(tmp_path / "a.jsonl", rows), []
    [sample] = prepared(model, path, seq_len=10, notices=notices).train()
    assert split(sample) == [tuple(values[:10] for values in documents(model, path)[0])]
    assert [notice.removeprefix(f"{path}: ") for notice in notices] == [
        f"rows longer than --seq-len 10, truncated: 2 (they lose 17 trained tokens) (first: {path}, line 1)",
        f"rows with no token to train on, left out: 1 (first: {path}, line 2)",
    ]


def test_a_notice_of_cutting_names_the_place_of_its_row_in_these_very_files(tmp_path, bare_model):
    short, long = token_rows([2, 9])
    first, second = write_jsonl(tmp_path / "a.jsonl", [short]), tmp_path / "b.jsonl"
    for line in (1, 3):  # The tokens stay the same, and so their packing comes from the cache.
        second.write_text("\n" * (line - 1) + json.dumps(long))
        notices = []
        prepared(bare_model, first, second, seq_len=4, notices=notices)
        assert [it.partition("nothing lost: ")[2] for it in notices] == [f"1 (first: {second}, line {line})"]


def test_a_step_sees_the_same_samples_as_the_data_ranks_change_across_an_epochs_edge(tmp_path, bare_model):
    path = write_jsonl(tmp_path / "a.jsonl", token_rows([2] * 37))
    alone = first_ids(prepared(bare_model, path, packing=False).train(), range(74))
    assert sorted(alone[:37]) == sorted(alone[37:]) == list(range(1, 75, 2))
    assert sorted(alone[:37]) != alone[:37] != alone[37:]
    for step, ranks in enumerate([4, 4, 2, 2, 3, 3]):
        sent = prepared(bare_model, path, packing=False).model_dump_json()
        shares = np.array_split(np.arange(12 * step, 12 * step + 12), ranks)
        seen = [first_ids(PreparedData.model_validate_json(sent).train(), share) for share in shares]
        assert list(chain(*seen)) == alone[12 * step : 12 * step + 12]


def test_the_fingerprint_follows_the_training_samples(tmp_path, bare_model):
    rows = token_rows([3] * 20)
    path, copy = write_jsonl(tmp_path / "a.jsonl", rows), write_jsonl(tmp_path / "b.jsonl", rows)
    copy.write_bytes(copy.read_bytes().replace(b"\n", b"\r\n"))
    usual = prepared(bare_model, path).fingerprint
    assert prepared(bare_model, copy, eval_data=[str(path)]).fingerprint == usual
    changes = [{"seed": 1}, {"seq_len": 7}, {"shuffle": False}, {"packing": False}, {"eval_share": 0.1}]
    others = [prepared(bare_model, path, **change).fingerprint for change in changes]
    others += [prepared(bare_model, path, copy, data_weights=weights).fingerprint for weights in ([], [1, 1], [1, 2])]
    write_jsonl(path, [*rows[:-1], rows[-1] | {"labels": [1, 1, 1]}])
    assert len({usual, *others, prepared(bare_model, path).fingerprint}) == len(others) + 2


def test_sources_mix_by_weight_and_each_runs_through_its_own_epochs(tmp_path, bare_model):
    rows = token_rows([2] * 30)
    paths = write_jsonl(tmp_path / "a.jsonl", rows[:5]), write_jsonl(tmp_path / "b.jsonl", rows[5:])
    seen = first_ids(prepared(bare_model, *paths, data_weights=[3, 1], packing=False).train(), range(100))
    assert Counter(seen) == {token: 15 if token < 10 else 1 for token in range(1, 60, 2)}
    assert {sum(token < 10 for token in seen[start : start + 4]) for start in range(96)} == {3}
    resumed = prepared(bare_model, *paths, data_weights=[0.75, 0.25], packing=False).train()
    assert first_ids(resumed, range(41, 100)) == seen[41:]


@pytest.mark.parametrize("weights", [[], [1, 2]])
def test_a_held_out_share_is_never_trained_on_and_does_not_follow_the_seed(tmp_path, bare_model, weights):
    rows = token_rows([3] * 100)
    paths = write_jsonl(tmp_path / "a.jsonl", rows[:40]), write_jsonl(tmp_path / "b.jsonl", rows[40:])
    one, other = (prepared(bare_model, *paths, data_weights=weights, eval_share=0.1, seq_len=9, seed=s) for s in (1, 2))
    held = [ids for sample in one.eval() for ids, _ in split(sample)]
    training = one.train()
    trained = {ids[0] for index in range(3 * len(training)) for ids, _ in split(training[index])}
    assert len(held) == 10
    assert sorted([*trained, *(ids[0] for ids in held)]) == list(range(1, 300, 3))
    assert held == sorted(held) == [ids for sample in other.eval() for ids, _ in split(sample)]


def test_a_share_can_be_held_out_of_one_long_document(tmp_path, bare_model):
    path = write_jsonl(tmp_path / "a.jsonl", token_rows([71]))
    data = prepared(bare_model, path, eval_share=0.2, seq_len=8)
    assert (len(data.train()), len(data.eval())) == (8, 2)
    with pytest.raises(PlaitError, match="too small to hold out"):
        prepared(bare_model, path, eval_share=0.2)


def test_eval_data_keeps_its_order_and_leaves_training_as_it_was(tmp_path, bare_model):
    path, notices = write_jsonl(tmp_path / "a.jsonl", token_rows([2] * 9)), []
    plain = prepared(bare_model, path, packing=False)
    data = prepared(bare_model, path, packing=False, eval_data=[str(path)], notices=notices)
    assert plain.eval() is None
    assert first_ids(data.eval(), range(9)) == list(range(1, 19, 2))
    assert first_ids(data.train(), range(20)) == first_ids(plain.train(), range(20))
    assert ["in both --data and --eval-data" in notice for notice in notices] == [True]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"data_weights": [1, 2]}, "one weight for each"),
        ({"data_weights": 0}, "greater than 0"),
        ({"eval_data": "b.txt", "eval_share": 0.1}, "give one of them"),
    ],
)
def test_settings_that_disagree_are_refused(values, cause):
    with pytest.raises(PlaitError, match=cause):
        DataSettings.parse({"data": "a.txt"} | values)


@given(st.integers(1, 300), st.integers())
def test_a_permutation_takes_every_index_once(size, seed):
    assert sorted(Permutation(size, seed)) == list(range(size))


def test_the_order_is_the_same_in_every_version():
    """A resumed run depends on it."""
    assert list(Permutation(8, 42, 0, 0)) == [7, 0, 1, 4, 6, 3, 2, 5]


def test_a_permutation_favours_no_position():
    counts = Counter(pair for seed in range(1000) for pair in enumerate(Permutation(5, seed)))
    assert len(counts) == 25
    assert all(150 < count < 250 for count in counts.values())  # Four standard deviations.


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5))
def test_a_mixture_keeps_to_its_weights(weights):
    mixture, turns = Mixture(weights), [0] * len(weights)
    for turn in range(100):
        source, earlier = mixture[turn]
        assert earlier == turns[source]
        turns[source] += 1
    assert turns == pytest.approx([100 * weight / sum(weights) for weight in weights], abs=len(weights))


@given(st.sampled_from([1, 7, 64, 20_000]).flatmap(lambda n: st.tuples(st.just(n), st.lists(st.integers(1, n)))))
def test_packing_places_every_document_once_and_overfills_nothing(case):
    seq_len, lengths = case
    pieces = [(index, -1, length) for index, length in enumerate(lengths)]
    sequences = list(pack(pieces, seq_len))
    assert sorted(chain(*sequences)) == pieces
    assert all(sum(length for _, _, length in sequence) <= seq_len for sequence in sequences)


@pytest.mark.parametrize(
    ("shortest", "longest", "seq_len"), [(20, 200, 256), (200, 400, 1024), (50, 1000, 2048), (30, 600, 16384)]
)
def test_packing_wastes_under_two_percent_on_short_chats(shortest, longest, seq_len):
    draw = random.Random(0)
    pieces = [(0, 0, draw.randint(shortest, longest)) for _ in range(5000)]
    assert sum(length for _, _, length in pieces) / (len(list(pack(pieces, seq_len))) * seq_len) > 0.98
