"""Training with peft and torch.optim.AdamW in one process, to hold Plait's adapters against."""

import re
import warnings

import torch
from safetensors.torch import load_file

from tests.train.exports import export, tensors_in
from tests.train.reference import FP32, decays, load, mean_loss, relative_error
from tests.train.runs import BATCH, OPTIMIZER


def adapter_of(run):
    return load_file(run.checkpoint / "adapter_model.safetensors")


def flags_of(options):
    """`plait train`'s for these arguments of `LoraConfig`."""
    words = []
    for key, value in options.items():
        flag = key if key.startswith(("lora_", "use_")) else f"lora_{key}"
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += ["--" + flag.replace("_", "-"), *(f"'{it}'" for it in values)]
    return " ".join(words)


def wrapped(model_folder, options):
    import peft

    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(load(model_folder), peft.LoraConfig(**options)).train()


def opened(model_folder, adapter_folder):
    import peft

    with warnings.catch_warnings(record=True, action="always") as caught:
        model = peft.PeftModel.from_pretrained(load(model_folder), adapter_folder)
    assert [str(it.message) for it in caught if re.search("missing|unexpected", str(it.message), re.I)] == []
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(torch.arange(8, 24)[None], use_cache=False).logits


def train(model, rows):
    """Returns each step's loss and gradient norm."""
    named = {name: it for name, it in model.named_parameters() if it.requires_grad}
    groups = [
        {"params": [it for name, it in named.items() if decays(name, it)]},
        {"params": [it for name, it in named.items() if not decays(name, it)], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, **{key: OPTIMIZER[key] for key in ("lr", "weight_decay", "eps")})
    metrics = []
    for start in range(0, len(rows), BATCH):
        optimizer.zero_grad()
        (loss := mean_loss(model, rows[start : start + BATCH])).backward()
        norm = torch.nn.utils.clip_grad_norm_(named.values(), OPTIMIZER["max_norm"])
        optimizer.step()
        metrics.append({"loss": loss.item(), "grad_norm": norm.item()})
    return metrics


def assert_same_training(run, metrics, first, got, expected):
    assert len(run.metrics) == len(metrics)
    for kind in ("loss", "grad_norm"):
        errors = [relative_error(ours[kind], theirs[kind]) for ours, theirs in zip(run.metrics, metrics, strict=True)]
        assert max(errors) <= FP32[kind], (kind, errors)
    assert got.keys() == expected.keys()
    errors = {name: relative_error(got[name] - first[name], it - first[name]) for name, it in expected.items()}
    assert {name: error for name, error in errors.items() if not error <= FP32["update"]} == {}


def assert_matches_peft(run, model_folder, options, first, rows):
    """peft chooses its targets from the same `options`, and starts from the `first` adapter's values."""
    import peft

    model = wrapped(model_folder, options)

    def state():
        return peft.get_peft_model_state_dict(model, save_embedding_layers=False)

    assert {name: it.shape for name, it in first.items()} == {name: it.shape for name, it in state().items()}
    for name, tensor in state().items():
        tensor.copy_(first[name])
    assert_same_training(run, train(model, rows), first, adapter_of(run), state())
    expected = logits(model)
    torch.testing.assert_close(logits(opened(model_folder, run.checkpoint)), expected, rtol=0, atol=2e-5)
    merged = export(run.folder, "--merge")
    torch.testing.assert_close(logits(load(merged)), expected, rtol=0, atol=2e-5)
    assert tensors_in(merged).keys() - {"lm_head.weight"} == tensors_in(model_folder).keys() - {"lm_head.weight"}
