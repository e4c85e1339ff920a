"""Training with transformers and torch.optim.AdamW in one process, to hold Plait's runs against."""

from unittest import mock

import torch

from tests.train.runs import BATCH, OPTIMIZER, read_tensors

# Relative errors: of each step's figures, and of each tensor. fp32 sums in another order stay well below them.
FP32 = {"loss": 2e-6, "grad_norm": 2e-5, "update": 1e-3, "exp_avg": 1e-4, "exp_avg_sq": 1e-4}

# The norms and biases that have more than one dimension, from the models' code: a row for each head or expert.
WIDE_NORMS_AND_BIASES = (
    *("self_attn.q_norm.weight", "self_attn.k_norm.weight"),  # Cohere
    *("experts.gate_up_proj_bias", "experts.down_proj_bias"),  # gpt-oss
    *("rg_lru.input_gate_bias", "rg_lru.recurrent_gate_bias"),  # RecurrentGemma
    *("compressor.position_bias", "indexer.position_bias"),  # DeepSeek V4
    *("r_r_bias", "r_s_bias", "r_w_bias"),  # XLNet
    "position_bias.relative_attention_bias",  # CPM-Ant
    "mamba.dt_proj_bias",  # Zamba
    "moe_statics.e_score_correction_bias",  # ERNIE 4.5
    "post_expert_norm.weight",  # Ergo
    "norm.scale",  # Inkling 2
)


def decays(name, parameter):
    return parameter.ndim > 1 and not name.endswith(WIDE_NORMS_AND_BIASES)


def text_class(config):
    """The class that opens a model for text."""
    import transformers

    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText


def load(folder, dtype=torch.float32):
    from transformers import AutoConfig

    kind = text_class(AutoConfig.from_pretrained(folder))
    model = kind.from_pretrained(folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager")
    with torch.device("meta"):
        as_designed = type(model)(model.config)
    for name, parameter in as_designed.named_parameters():  # Loading thaws even a table of sines.
        model.get_parameter(name).requires_grad_(parameter.requires_grad)
    return model


def mean_loss(model, rows):
    """Over all targets of the rows, each row run alone."""
    total, targets = 0, 0
    for row in rows:
        logits = model(torch.tensor([row["input_ids"]]), use_cache=False).logits[0]
        labels = torch.tensor(row["labels"])[1:]
        total += torch.nn.functional.cross_entropy(logits[:-1], labels, reduction="sum")
        targets += int((labels != -100).sum())
    return total / max(1, targets)


class Reference:
    def __init__(self, model_folder, rows, batch=BATCH):
        """`rows` are taken `batch` at a time; with no `batch`, they are already a list for each step."""
        model = load(model_folder)
        named = dict(model.named_parameters())
        self.initial = {name: parameter.detach().clone() for name, parameter in named.items()}
        groups = [
            {"params": [p for name, p in named.items() if decays(name, p)]},
            {"params": [p for name, p in named.items() if not decays(name, p)], "weight_decay": 0},
        ]
        optimizer = torch.optim.AdamW(groups, **{key: OPTIMIZER[key] for key in ("lr", "weight_decay", "eps")})
        self.metrics = []
        for step in [rows[at : at + batch] for at in range(0, len(rows), batch)] if batch else rows:
            optimizer.zero_grad()
            loss = mean_loss(model, step)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(named.values(), OPTIMIZER["max_norm"])
            optimizer.step()
            self.metrics.append({"loss": loss.item(), "grad_norm": norm.item()})
        self.model = model
        self.state = {name: parameter.detach() for name, parameter in named.items()} | {
            f"{name}/{kind}": optimizer.state[parameter].get(kind, torch.zeros_like(parameter))
            for name, parameter in named.items()
            for kind in ("exp_avg", "exp_avg_sq")
            if parameter.requires_grad
        }

    def state_of(self, run):
        """The run's weights and moments by the names in the model, to which transformers' own loading takes them."""
        state = run.state()
        if state.keys() == self.state.keys() and all(it.shape == self.state[key].shape for key, it in state.items()):
            return state
        stored, renamed = read_tensors(run.checkpoint, "model"), {}
        for suffix in ("", "/exp_avg", "/exp_avg_sq"):
            # A tensor that has no moments has had no gradient. A buffer keeps its values, which may be indices.
            blank = {key: it * 0 if suffix and it.is_floating_point() else it for key, it in stored.items()}
            tensors = {key: state.get(key + suffix, it) for key, it in blank.items()}
            with mock.patch.object(type(self.model), "_initialize_missing_keys"):  # It may clear a row.
                model = type(self.model).from_pretrained(None, config=self.model.config, state_dict=tensors)
            renamed |= {name + suffix: it.detach() for name, it in model.named_parameters()}
        return {name: renamed[name] for name in self.state}

    def errors(self, run, vector_updates=True):
        """The worst relative error of each kind, and where it is."""
        found = {kind: [] for kind in FP32}
        assert [record["step"] for record in run.metrics] == list(range(1, len(self.metrics) + 1))
        for record, expected in zip(run.metrics, self.metrics, strict=True):
            for kind, value in expected.items():
                found[kind].append((relative_error(record[kind], value), f"step {record['step']}"))
        state = self.state_of(run)
        for name, expected in self.state.items():
            if (start := self.initial.get(name)) is None:
                found[name.partition("/")[2]].append((relative_error(state[name], expected), name))
            elif vector_updates or start.ndim > 1:
                found["update"].append((relative_error(state[name] - start, expected - start), name))
        return {kind: max(errors) for kind, errors in found.items()}

    def assert_matches(self, run, tolerance=FP32, vector_updates=True):
        errors = self.errors(run, vector_updates)
        assert {kind: worst for kind, worst in errors.items() if not worst[0] <= tolerance[kind]} == {}


def relative_error(got, expected):
    got, expected = torch.as_tensor(got), torch.as_tensor(expected)
    assert got.shape == expected.shape
    # In pieces: whole fp64 copies of a real model's tensors take longer than training it.
    pieces = zip(got.flatten().split(1 << 16), expected.flatten().split(1 << 16), strict=True)
    norms = [torch.stack([(ours.double() - theirs).norm(), theirs.double().norm()]) for ours, theirs in pieces]
    error, size = torch.stack(norms).norm(dim=0)
    return (error / (size + 1e-30)).nan_to_num(float("inf")).item()
