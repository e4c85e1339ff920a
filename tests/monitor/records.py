"""Records shaped as the training loop writes them."""


def step_record(step, **changes):
    return {
        "step": step,
        "loss": 1 + 8 / step,
        "grad_norm": 0.5,
        "learning_rate": 3e-4,
        "tokens": 4096,
        "target_tokens": 4000,
        "step_time": 2.0,
        "tokens_per_second": 2048.0,
        "mfu": 0.425,
        "epoch": step / 100,
        "peak_memory": 3 * 2**30,
        "skipped": False,
        "time": 1.8e9 + 2 * step,
        "seconds": {"forward": 0.5, "backward": 1.25},
    } | changes
