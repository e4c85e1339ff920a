import json
import math
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pytest
import yaml

from plait.cli.flags import Parser, add_flags, read_settings
from plait.cli.main import main
from plait.config.train import TrainConfig
from plait.device.datasheets import GIB, GPUS, find_gpu
from plait.layout.degrees import Layout
from plait.model.families import read_architecture
from plait.model.stages import assign_layers
from plait.pipeline.schedules import build_schedule
from plait.plan import search
from plait.plan.cluster import Cluster
from plait.plan.memory import Activations, fullest
from plait.plan.settings import ClusterSettings, PlanSettings
from plait.plan.timing import Prices
from plait.plan.workload import Workload
from tests.plan.models import DEEPSEEK_V3, LLAMA_1B, LLAMA_8B, LLAMA_70B, QWEN3_30B, SHAPES, SMOLLM2, write_config
from tests.sweeps import sweep

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "configs").glob("*.yaml"))


@pytest.fixture
def plan(tmp_path, capsys):
    """Returns the status, and what was printed on stdout and on stderr."""

    def plan(config, flags):
        status = main(["plan", *flags.split(), "--model", str(write_config(tmp_path / "model", config))])
        return status, *capsys.readouterr()

    return plan


def layouts(plan, config, flags):
    status, out, _ = plan(config, flags + " --json")
    assert status == 0
    return json.loads(out)["layouts"]


def train_config(*words):
    parser = Parser()
    add_flags(parser, TrainConfig)
    return read_settings(parser.parse_args(words), TrainConfig)


def test_70b_on_1024_gpus_is_ranked(plan):
    status, out, _ = plan(LLAMA_70B, "--gpus 1024 --seq-len 8192 --global-batch-size 2048 --top 3 --json")
    assert status == 0
    found = json.loads(out)
    times = [layout["estimates"]["step_seconds"] for layout in found["layouts"]]
    assert len(times) == 3
    assert times[0] < 1.1 * min(times)
    for layout in found["layouts"]:
        config = train_config("--data", "rows", "--output-dir", "run", *layout["flags"].split())
        assert config.layout_for_world(1024) == Layout(**{name: layout["settings"][name] for name in vars(Layout())})
        assert layout["estimates"]["peak_bytes"] <= found["room_bytes"] < 79 * GIB
        assert "tp" not in layout["between_machines"]


@pytest.mark.parametrize(("config", "gpus", "size"), [(QWEN3_30B, 16, "30.5B"), sweep(DEEPSEEK_V3, 256, "671B")])
def test_a_model_with_experts_gets_a_layout_that_fits(plan, config, gpus, size):
    job = f"--gpus {gpus} --seq-len 4096 --global-batch-size {8 * gpus}"
    status, out, _ = plan(config, job)
    flags = out.splitlines()[-1].removeprefix("Add to `plait train`: ")
    assert status == 0
    assert f"{size} parameters" in out
    assert "--ep 8" in out
    assert plan(config, f"{job} {flags}")[1].endswith("It fits.\n")


def test_ep_divides_the_experts_weights_and_gradients_but_not_their_state_again(plan):
    whole, cut = (layouts(plan, QWEN3_30B, f"--sharding 8 --ep {ep} --gpu-memory 400")[0] for ep in (1, 4))
    spared = 48 * 128 * 3 * 2048 * 768 * 3 // 4
    differences = [whole["buffer_bytes"][name] - cut["buffer_bytes"][name] for name in whole["buffer_bytes"]]
    assert differences == pytest.approx([2 * spared, 4 * spared, 0], abs=1 << 20)


def test_a_token_costs_only_the_experts_that_it_chooses(plan):
    job = "--dp 1 --gpu-memory 5000 --seq-len 4096 --global-batch-size 256 --micro-batch-size 64"
    few, more = (layouts(plan, QWEN3_30B | {"num_experts_per_tok": k}, job)[0]["estimates"] for k in (8, 9))
    flops = 256 * 4096 * 48 * 6 * 3 * 2048 * 768
    assert more["step_seconds"] - few["step_seconds"] == pytest.approx(flops / (0.55 * 989e12), rel=0.02)


def test_stages_are_balanced_by_the_cost_of_each_layer():
    config = QWEN3_30B | {"num_hidden_layers": 12, "vocab_size": 128, "mlp_only_layers": [0, 1]}
    model = read_architecture(config | {"intermediate_size": 8 * 6144})  # Those two cost about five others each.
    assert [len(layers) for layers in assign_layers(model, Layout(pp=2), 4096)] == [2, 10]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_is_a_training_config_that_fits(plan, path):
    config = train_config(str(path))
    gpu = "A100-40GB" if config.layout(1).world_size == 1 else "H100"
    status, out, _ = plan(SHAPES[yaml.safe_load(path.read_text())["model"]], f"{path} --gpu {gpu}")
    assert (status, out.splitlines()[-1]) == (0, "It fits.")


def test_a_checked_layout_gives_the_figures_that_the_ranking_did(plan):
    job = "--gpus 8 --seq-len 4096 --global-batch-size 64"
    for ranked in layouts(plan, LLAMA_8B, job + " --top 3"):
        assert layouts(plan, LLAMA_8B, f"{job} {ranked['flags']}") == [ranked]


def test_buffers_of_a_known_model_take_2_plus_4_plus_12_over_s_bytes_per_parameter(plan):
    (found,) = layouts(plan, LLAMA_8B, "--sharding 8 --micro-batch-size 1")
    parameters = 8_030_261_248
    assert found["buffer_bytes"] == {
        "parameters": 2 * parameters,
        "gradients": 4 * parameters,
        "state": 1.5 * parameters,
    }


def test_a_near_tie_goes_to_the_simpler_layout_and_a_clear_gain_does_not(plan):
    status, out, _ = plan(SMOLLM2, "--gpus 8 --deterministic --top 1")  # With no CUDA graphs, launches set the pace.
    (split,) = layouts(plan, SMOLLM2, "--gpus 8 --deterministic --tp 2 --top 1")
    assert (status, out.splitlines()[-1]) == (0, "Add to `plait train`: --sharding 8 --micro-batch-size 4")
    assert 1 < float(out.splitlines()[5].split()[0]) / split["estimates"]["step_seconds"] < 1.01
    (slow_network,) = layouts(plan, LLAMA_1B, "--gpus 16 --network-gbps 1 --top 1")
    assert slow_network["between_machines"] == ["pp"]


def test_deterministic_runs_the_same_kernels_and_so_takes_no_more_memory(plan):
    usual, exact = (layouts(plan, LLAMA_1B, f"--dp 1 --seq-len 4096 {flag}")[0] for flag in ("", "--deterministic"))
    assert exact["estimates"]["peak_bytes"] == usual["estimates"]["peak_bytes"]


def test_a_steps_time_is_its_flops_at_the_assumed_speed(plan):
    (found,) = layouts(plan, LLAMA_8B, "--dp 1 --gpu-memory 200 --seq-len 4096 --global-batch-size 64")
    matrices, attention = 8_030_261_248 - 128_256 * 4096, 32 * 4 * 2048 * 4096  # Per token, which sees half the rest.
    flops = 64 * 4096 * (6 * matrices + 3.5 * attention)
    assert found["estimates"]["step_seconds"] == pytest.approx(flops / (0.55 * 989e12), rel=0.02)


@pytest.mark.parametrize(
    ("config", "ranks", "replays"),
    [(SMOLLM2, 2, True), (LLAMA_1B, 1, True), (LLAMA_1B, 2, False), (SMOLLM2 | {"head_dim": 208}, 1, False)],
    ids=["small", "large-alone", "over-2-gib-of-gradients", "no-flash-kernel"],
)
def test_launches_are_free_only_where_training_would_replay_them(config, ranks, replays):
    work = Workload(read_architecture(config), Layout(dp=ranks), seq_len=64)
    (forward,) = Prices(work, Cluster(GPUS["H100"], ranks, GIB)).forward
    assert (forward < config["num_hidden_layers"] * 0.4e-3) == replays


def test_fp32_attention_on_a_gpu_takes_memory_in_proportion_to_the_length():
    works = [Workload(read_architecture(LLAMA_8B), Layout(), length, precision="fp32") for length in (4096, 8192)]
    short, long = (Activations(work, 0).saved(0) for work in works)
    assert long == 2 * short


def test_fp8_has_the_buffers_of_bf16_and_a_shorter_step(plan):
    (bf16,), (fp8,) = (layouts(plan, LLAMA_8B, f"--tp 8 --precision {precision}") for precision in ("bf16", "fp8"))
    assert fp8["buffer_bytes"] == bf16["buffer_bytes"]
    assert 1 < bf16["estimates"]["step_seconds"] / fp8["estimates"]["step_seconds"] < 1.5


def test_the_planner_takes_every_precision_of_training():
    assert PlanSettings.model_fields["precision"].annotation == TrainConfig.model_fields["precision"].annotation


def test_a_split_of_the_layers_fixes_the_pipeline(plan):
    for layout in layouts(plan, LLAMA_1B, "--gpus 4 --pp-split 5 4 4 3 --vpp 2 --top 2"):
        assert (layout["settings"]["pp"], layout["settings"]["vpp"]) == (2, 2)
        assert "--pp-split 5 4 4 3" in layout["flags"]


def test_a_layout_that_will_not_fit_fails_and_names_one_that_will(plan):
    job = "--seq-len 32768 --global-batch-size 8"
    status, out, err = plan(LLAMA_8B, job + " --dp 8")
    assert status == 1
    assert "~peak" in out
    assert "will not fit" in err
    assert plan(LLAMA_8B, f"{job} --gpus 8 {err.split('`')[1]}")[1].endswith("It fits.\n")


@pytest.mark.parametrize(
    ("config", "gpus", "enough"), [(LLAMA_8B, 1, [2]), sweep(LLAMA_70B, 8, [16])], ids=["8b-on-1", "70b-on-8"]
)
def test_too_few_gpus_are_told_of_offload_and_of_the_fewest_that_would_do_without(plan, config, gpus, enough):
    status, _, err = plan(config, f"--gpus {gpus} --no-offload")
    assert status == 1
    assert f"without offload, {enough[0]} GPUs would take `" in err
    assert err.split("`")[1::2] == [layouts(plan, config, f"--gpus {count}")[0]["flags"] for count in [gpus, *enough]]


@pytest.mark.parametrize(
    ("flags", "widths"),
    [
        ("--micro-batch-size 2", 2 * 4096 + (4096 + 1024)),
        ("--micro-batch-size 1 --lora-target-modules all-linear", 4 * 4096 + 2 * (4096 + 1024) + 3 * (4096 + 14336)),
    ],
)
def test_llama_8b_with_lora_takes_at_most_a_twentieth_more_than_torchtunes_16_2_gib(plan, flags, widths):
    job = "--gpu RTX4090 --dp 1 --seq-len 2048 --global-batch-size 2 --lora-r 8 --recompute"
    (found,), adapters = layouts(plan, LLAMA_8B, f"{job} {flags}"), 32 * 8 * widths
    assert list(found["buffer_bytes"].values()) == [2 * (8_030_261_248 + adapters), 4 * adapters, 12 * adapters]
    assert found["estimates"]["peak_bytes"] <= 1.05 * 16.2 * GIB


def test_llama_8b_trains_in_full_on_one_h100_with_offload(plan):
    (found,) = layouts(plan, LLAMA_8B, "--gpus 1")
    assert (found["settings"]["offload"], found["estimates"]["fits"]) == (True, True)
    assert found["buffer_bytes"]["state"] == 0
    assert found["estimates"]["host_bytes_per_machine"] == pytest.approx(12 * 8_030_261_248, rel=0.005)


def test_llama_70b_trains_in_full_on_8_h100s_at_stage_3_with_offload(plan):
    assert plan(LLAMA_70B, "--sharding 8 --sharding-stage 3 --offload --recompute")[1].endswith("It fits.\n")
    assert plan(LLAMA_70B, "--sharding 8 --sharding-stage 3 --recompute --gpus 8")[0] == 1


@pytest.mark.parametrize(
    ("memory", "choices"),
    [(60, {}), (30, {"sharding_stage": 2}), (16, {"sharding_stage": 3}), (12, {"sharding_stage": 3, "offload": True})],
)
def test_the_simplest_way_to_save_memory_that_fits_is_chosen(plan, memory, choices):
    (found,) = layouts(plan, LLAMA_8B, f"--gpus 32 --tp 1 --pp 1 --sep 1 --top 1 --gpu-memory {memory}")
    assert {name: it for name, it in found["settings"].items() if name in ("sharding_stage", "offload")} == choices


def test_frozen_weights_count_as_such_in_the_search(plan):
    (found,) = layouts(plan, LLAMA_70B, "--gpus 2 --lora-r 8 --top 1")
    assert "offload" not in found["settings"]
    assert found["buffer_bytes"]["state"] < GIB / 8


def test_a_job_may_freeze_a_tower_as_in_training(plan):
    config, flags = {"model_type": "llava", "text_config": LLAMA_1B}, "--sharding 1 --freeze layers.0"
    assert layouts(plan, config, f"{flags} vision_tower") == layouts(plan, config, flags)


def test_an_adapter_is_named_as_such(tmp_path, capsys):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert main(["plan", "--gpus", "1", "--model", str(tmp_path)]) == 1
    assert "give its base as --model" in capsys.readouterr().err


def test_a_slight_gain_is_not_worth_a_nearly_full_gpu(plan):
    job = "--gpus 32 --seq-len 8192 --global-batch-size 128"
    (chosen,), (full,) = (
        layouts(plan, LLAMA_70B, f"{job} {flags}") for flags in ("--top 1", "--sharding 2 --pp 2 --tp 8")
    )
    assert chosen["estimates"]["peak_bytes"] < 64 * GIB < 72 * GIB < full["estimates"]["peak_bytes"]
    assert 1 < chosen["estimates"]["step_seconds"] / full["estimates"]["step_seconds"] < 1.01


@pytest.mark.sweep
@pytest.mark.parametrize("batch", [32, 128])
@pytest.mark.parametrize("seq_len", [2048, 8192])
@pytest.mark.parametrize(
    ("config", "gpus"), [(LLAMA_8B, n) for n in (3, 4, 8, 16)] + [(LLAMA_70B, n) for n in (24, 32)]
)
def test_the_choice_holds_up_against_every_candidate(config, gpus, seq_len, batch):
    base, cluster = Workload(read_architecture(config), Layout(), seq_len), ClusterSettings().cluster(gpus)
    (chosen,) = search.search(base, batch, cluster, {}, 1)
    assert chosen == search.search(base, batch, cluster, {}, 8)[0]
    candidates = (search._workloads(base, it, batch, cluster, {}) for it in search._layouts(base, batch, cluster, {}))
    for work, _ in chain.from_iterable(candidates):
        prices = Prices(work, cluster)
        seconds = prices.simulated().seconds if prices.rough() < 1.1 * chosen.timing.seconds else math.inf
        if seconds < 1.01 * chosen.timing.seconds and (peak := fullest(work).peak) <= cluster.room:
            assert chosen.timing.seconds < 1.15 * seconds, work.flags()
            assert chosen.memory.peak < 0.98 * cluster.room or peak > 0.9 * cluster.room, work.flags()


@pytest.mark.parametrize(
    "fixed", [{"tp": 2, "micro_batch_size": 1}, {"dp": 2, "recompute": True}, {"sharding": 3, "pp": 2, "vpp": 2}]
)
def test_what_the_user_fixes_stays_fixed(plan, fixed):
    flags = " ".join(f"--{name} {'' if value is True else value}" for name, value in fixed.items())
    for layout in layouts(plan, LLAMA_1B, f"--gpus 12 --top 2 {flags}"):
        assert fixed.items() <= layout["settings"].items()


def test_the_network_counts_only_where_a_group_crosses_machines(plan):
    def seconds(flags):
        return layouts(plan, LLAMA_8B, flags)[0]["estimates"]["step_seconds"]

    assert seconds("--tp 8") == seconds("--tp 8 --network-gbps 10")
    assert seconds("--tp 8") < seconds("--tp 8 --gpus-per-machine 4") < seconds("--tp 8 --gpus-per-machine 2") / 1.2


@pytest.mark.parametrize(
    ("layout", "crossing"),
    [
        (Layout(tp=4, sep=2, pp=3), {"pp"}),
        (Layout(tp=3, dp=8), {"tp", "dp"}),
        (Layout(tp=2, sep=6, dp=2), {"sep", "dp"}),
        (Layout(tp=2, sharding=4, dp=3, ep=4), {"dp"}),
        (Layout(sharding=2, pp=4, dp=3, ep=6), {"dp", "ep"}),
    ],
)
def test_groups_cross_machines_where_their_ranks_do(layout, crossing):
    cluster = Cluster(GPUS["H100"], 24, GIB)
    for axis in ("tp", "sep", "pp", "dp", "ep"):
        truly = any(len({peer // 8 for peer in layout.group(rank, axis)}) > 1 for rank in range(24))
        assert cluster.crosses(layout, axis) == truly == (axis in crossing)


@pytest.mark.parametrize(
    ("schedule", "vpp", "count"), [("1f1b", 1, 40), ("interleaved", 2, 41), ("zero-bubble", 2, 39)]
)
def test_a_shortened_schedule_stands_for_the_whole(monkeypatch, schedule, vpp, count):
    def figures():
        work = replace(whole)
        peaks = [Activations(work, 0).play(stage)[1] for stage in range(4)]
        return [Prices(work, Cluster(GPUS["H100"], 4, GIB)).simulated().seconds, *peaks]

    whole = Workload(read_architecture(LLAMA_8B), Layout(pp=4, vpp=vpp), 4096, 1, count, schedule=schedule)
    assert whole.played_micro_batches < count / 2
    shortened = figures()
    monkeypatch.setattr(Workload, "played_micro_batches", count)
    assert whole.actions() == build_schedule(schedule, 4, vpp, count)
    assert shortened == pytest.approx(figures(), rel=0.03)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (LLAMA_1B, "", "give --gpus"),
        (LLAMA_1B, "--gpus 8 --tp 3", "does not divide --gpus 8"),
        (LLAMA_1B, "--gpus 8 --gpu TPU", "is not one of B200, H200-NVL"),
        (LLAMA_1B, "--gpus 8 --gpu-memory 81920", "--gpu-memory"),
        (LLAMA_1B, "--gpus 8 --gpu A100 --precision fp8", "has no fp8"),
        (LLAMA_1B, "--dp 10000000", "limit is 65,536"),
        ({"model_type": ["llama"]}, "--gpus 8", "names no model_type"),
        (LLAMA_1B, "--gpus 8 --ep 2", "has no experts"),
        (QWEN3_30B, "--gpus 16 --tp 4 --ep 8", "must divide dp x sharding x sep, which is 4; use --ep 4"),
        (QWEN3_30B, "--gpus 256 --ep 256", "only 128 experts. The nearest layouts that work: --sharding 256 --ep 128"),
        (LLAMA_1B, "--gpus 1 --lora-r 8 --lora-target-modules w1", "matches nothing that can be adapted"),
        (LLAMA_1B, "--gpus 1 --freeze layers.16", "matches no tensor"),
        (LLAMA_1B, "--gpus 1 --freeze model lm_head", "leaves no tensor to train"),
        (LLAMA_1B, "--pp 17", "only 16 layers"),
        (LLAMA_1B, "--pp 2 --pp-split 1 2", "--pp-split needs 2 numbers"),
        (LLAMA_1B, "--gpus 1 --gpu-memory 1", "No layout fits"),
        ({"model_type": "gpt2"}, "--gpus 4", "use --sharding 4"),
    ],
)
def test_a_mistake_gets_one_message(plan, config, flags, message):
    status, _, err = plan(config, flags)
    assert status == 1
    assert message in err


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe"),
        ("rtx4090", "RTX 4090"),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_gpus_are_found_by_the_names_that_cuda_gives(name, kind):
    assert find_gpu(name) is GPUS.get(kind)
