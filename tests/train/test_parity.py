"""Every layout gives the loss, gradient norm, weights and moments of transformers in one process."""

from itertools import combinations

import pytest

from plait.config.data import DataSettings
from plait.data.prepare import prepare
from plait.layout.degrees import AXES
from tests.sweeps import sweep
from tests.train.reference import Reference, load, mean_loss
from tests.train.runs import BATCH, OPTIMIZER, SEQ_LEN, VOCAB, make_model, random_rows, write_rows


def train_in_legs(run, legs, steps_each=1):
    """Each leg resumes the one before it on its own layout."""
    for number, leg in enumerate(legs, 1):
        run.train(f"--max-steps {len(legs) * steps_each} --stop-at-step {number * steps_each} {leg}")
    return run


def check(new_run, tmp_path, legs, rows=None, family="llama", steps_each=1, **config):
    model, rows = make_model(tmp_path / "model", family, **config), rows or random_rows(len(legs) * steps_each * BATCH)
    run = train_in_legs(new_run(model=model, data=write_rows(tmp_path / "rows.jsonl", rows)), legs, steps_each)
    Reference(model, rows).assert_matches(run)
    return run


def test_each_axis_alone(new_run, reference):
    reference(12).assert_matches(train_in_legs(new_run(), ["", *(f"--{axis} 2" for axis in AXES)], steps_each=2))


def test_each_pair_of_axes(new_run, reference):
    legs = [f"--{first} 2 --{second} 2" for first, second in combinations(AXES, 2)]
    reference(10).assert_matches(train_in_legs(new_run(), legs))


def test_sixteen_ranks(new_run, reference):
    reference(2).assert_matches(new_run().train("--max-steps 2 --tp 2 --sep 2 --sharding 2 --pp 2 --vpp 2"))


CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 7},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2},
    "qwen3": {"head_dim": 10},
}


@pytest.mark.parametrize(
    ("family", "tied"),
    [
        *[("llama", True), ("mistral", False), ("qwen2", True), ("qwen3", False)],
        *[sweep("llama", False), sweep("mistral", True), sweep("qwen2", False), sweep("qwen3", True)],
    ],
)
def test_each_family_and_its_checkpoint_reloads_with_no_odd_key(new_run, tmp_path, family, tied):
    from transformers import AutoModelForCausalLM

    legs = ["--sharding 3 --micro-batch-size 2", "--tp 2 --pp 2" if tied else "--sep 2 --pp 2"]
    run = check(new_run, tmp_path, legs, family=family, tie_word_embeddings=tied, **CONFIGS[family])
    model, info = AutoModelForCausalLM.from_pretrained(run.checkpoint, output_loading_info=True)
    assert not any(info.values())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_schedules_with_uneven_layers_and_fewer_micro_batches_than_stages(new_run, reference):
    legs = [
        "--pp 4 --micro-batch-size 3",
        "--pp 3 --schedule zero-bubble --recompute",
        "--pp 2 --vpp 2 --schedule zero-bubble --sharding 2",
        "--pp 2 --vpp 2 --micro-batch-size 6",
        "--pp 3 --pp-split 0 5 0",
    ]
    reference(10).assert_matches(train_in_legs(new_run(), legs, steps_each=2))


@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 1), (9, 3), sweep(8, 2), sweep(14, 2)])
def test_heads_that_do_not_divide(new_run, tmp_path, heads, kv_heads):
    legs = [f"--{axis} {degree}" for axis in ("tp", "sep") for degree in (2, 3, 4)]
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": 1}
    check(new_run, tmp_path, legs, family="qwen2", **sizes)


def test_labels_at_every_edge_of_the_vocabulary_shards(new_run, tmp_path):
    edges = [0, 24, 25, 32, 33, 49, 50, 66, 67, 74, 75, 100]
    rows = [{"input_ids": edges[n:] + edges[:n], "labels": edges[n:] + edges[:n]} for n in range(2 * BATCH)]
    run = check(new_run, tmp_path, ["--tp 3", "--tp 4"], rows, tie_word_embeddings=False, pad_token_id=25)
    assert len(run.state()["lm_head.weight"]) == VOCAB


def with_targets(places, length=32):
    ids = [(5 * n + len(places)) % VOCAB for n in range(length)]
    return {"input_ids": ids, "labels": [token if n in places else -100 for n, token in enumerate(ids)]}


def test_uneven_targets_and_a_batch_that_does_not_divide(new_run, tmp_path, model):
    rows = [with_targets(range(32 - count, 32)) for count in (1, 3, 17, 30)]
    data = write_rows(tmp_path / "uneven.jsonl", rows)
    run = new_run(f"--global-batch-size 4 --eval-data {data} --eval-steps 1", data=data)
    train_in_legs(run, ["--micro-batch-size 3", "--sharding 3", "--dp 5", "--pp 2 --tp 2 --micro-batch-size 2"])
    reference = Reference(model, rows * 4, batch=4)
    reference.assert_matches(run)
    after_each_step = [step["loss"] for step in reference.metrics[1:]] + [mean_loss(reference.model, rows).item()]
    assert [record["eval_loss"] for record in run.metrics] == pytest.approx(after_each_step, rel=2e-6)


def test_targets_around_a_segment_cut_and_a_step_with_none(new_run, tmp_path):
    around = [with_targets([16]), with_targets([15]), with_targets([17]), with_targets([31]), with_targets([1], 2)]
    rows = [*around, with_targets([], 1)] + [with_targets([])] * BATCH + [*around, with_targets([1, 2], 3)]
    run = check(new_run, tmp_path, ["--sep 2", "--sep 2", "--sep 4"], rows)
    assert (run.metrics[1]["loss"], run.metrics[1]["grad_norm"]) == (0, 0)


@pytest.mark.parametrize("equal_lengths", [False, True])
def test_a_packed_document_gives_what_it_gives_alone(new_run, tmp_path, equal_lengths):
    model = make_model(tmp_path / "model", "qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=3)
    rows = [with_targets(range(n % 9, 10), 10) for n in range(80)] if equal_lengths else random_rows(90, longest=17)
    data = write_rows(tmp_path / "short.jsonl", rows)
    samples = prepare(DataSettings(data=[str(data)], seq_len=SEQ_LEN), model, VOCAB, print).train()

    def documents(sample):
        ends = [sum(sample.lengths[: n + 1]) for n in range(len(sample.lengths))]
        cuts = [slice(end - length, end) for end, length in zip(ends, sample.lengths, strict=True)]
        return [{"input_ids": sample.input_ids[cut].tolist(), "labels": sample.labels[cut].tolist()} for cut in cuts]

    steps = [[row for n in range(BATCH) for row in documents(samples[step * BATCH + n])] for step in range(3)]
    assert all(len(step) > 2 * BATCH for step in steps)
    run = new_run("--packing --shuffle --micro-batch-size 2", model, data)
    Reference(model, steps, batch=None).assert_matches(train_in_legs(run, ["", "--sep 3", "--sep 2 --tp 2"]))


# With a small epsilon Adam's first updates are signs, so one gradient near zero spoils a short tensor's update by the
# same amount in any format. That fits within bf16's units, but not fp16's, where only the matrices' updates are held to
# the limit. An epsilon of the gradients' size has no such flips, and allows a tight limit on every tensor.
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("eps", "update"), [(1e-3, 20), sweep(1e-6, 100)])
def test_half_precision_tracks_fp32_in_masters_and_moments(new_run, model, rows, monkeypatch, precision, eps, update):
    monkeypatch.setitem(OPTIMIZER, "eps", eps)
    run = train_in_legs(new_run(f"--precision {precision}"), ["--sharding 2", "--tp 2 --pp 2"], steps_each=2)
    rounding = {"bf16": 2**-8, "fp16": 2**-11}[precision]
    units = {"loss": 1, "grad_norm": 5, "exp_avg": 20, "exp_avg_sq": 20, "update": update}
    tolerance = {kind: count * rounding for kind, count in units.items()}
    vector_updates = (precision, eps) != ("fp16", 1e-6)
    Reference(model, rows[: 4 * BATCH]).assert_matches(run, tolerance, vector_updates)


@pytest.mark.hub
def test_smollm2_has_the_loss_that_transformers_gives_it(new_run, tmp_path):
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M"
    ids = AutoTokenizer.from_pretrained(name)(topics["assignment"]).input_ids
    rows = [{"input_ids": ids[at : at + SEQ_LEN], "labels": ids[at : at + SEQ_LEN]} for at in (0, 100)]
    run = new_run("--global-batch-size 2 --bucket-size 4194304", name, write_rows(tmp_path / "text.jsonl", rows))
    run.train("--max-steps 1 --sharding 2 --save-only-model")
    assert run.metrics[0]["loss"] == pytest.approx(mean_loss(load(name), rows).item(), rel=1e-5)
