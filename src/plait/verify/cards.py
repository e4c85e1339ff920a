"""The self-checks of the user's job on the user's cards, afresh, and their results as a table."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from plait.config.verify import VerifySettings
from plait.device import card
from plait.device.self_check import Result
from plait.errors import PlaitError
from plait.launch.launcher import run_ranks
from plait.launch.rendezvous import claim_device
from plait.layout.degrees import Layout
from plait.model.setup import Setup
from plait.monitor.metrics import read_events
from plait.parallel.mesh import Mesh
from plait.plan.advice import fit_to_memory
from plait.train.preflight import settle_precision
from plait.train.self_checks import SelfChecks


def check_cards(setup: Setup, ranks: Layout) -> Iterator[str]:
    """Lines of text. The checks take their widths from `setup`, and run on `ranks`, which fits this machine."""
    setup = setup.model_copy(update={"config": settle_precision(setup.config, "cuda", lambda _: None)})
    setup.config = fit_to_memory(setup, lambda _: None)
    yield f"self-checks in {setup.precision} on {ranks.flags() or 'one rank'}, at the job's own widths"
    job = {"setup": setup.model_dump(mode="json"), "ranks": asdict(ranks)}
    reports = run_ranks(_check_one_card, ranks.world_size, job, timeout=setup.config.ddp_timeout)
    for described, count in Counter(report["card"] for report in reports).items():
        yield f"{count} x {described}"
    yield f"\n{'fast path':26}{'worst relative error':>21}{'limit':>9}  result"
    for path, found in reports[0]["results"].items():
        results = {int(rank): Result.model_validate(result) for rank, result in found.items()}
        yield _row(path, results)
    yield ""


def fallbacks(run: Path) -> Iterator[str]:
    """Of a run that has saved in the background. Its first snapshot is the one check that needs a real run."""
    notices = [(event["fallback"], event["text"]) for event in read_events(run) if "fallback" in event]
    for cause, text in notices:
        yield text if cause == "saver" else f"FAILED in that run: {text.removeprefix('warning: self-check: ')}"
    if all(cause == "self_check" for cause, _ in notices):
        yield "its first snapshot, copied by CUDA IPC, has the GPU's own checksums"


def _check_one_card(job: Any) -> dict[str, Any]:
    settings = VerifySettings.model_validate(job["setup"]["config"])
    setup = Setup.model_validate(job["setup"] | {"config": settings})
    device = claim_device("cuda", deterministic=settings.deterministic)
    checks = SelfChecks(Mesh(Layout(**job["ranks"]), device, settings.ddp_timeout), lambda _: None, remember=False)
    try:
        checks.of_run(setup)
    except torch.OutOfMemoryError:
        raise PlaitError(
            "the GPU has no room for the self-checks, and so none for the job; "
            "see what else uses it, or ask `plait plan` for a layout that fits"
        ) from None
    described = card.describe(device)
    versions = ", ".join(f"{name} {value}" for name, value in described.items() if name not in ("card", "uuid"))
    results = {path: {rank: it.model_dump() for rank, it in found.items()} for path, found in checks.results.items()}
    return {"card": f"{described['card']}: {versions}", "results": results}


def _row(path: str, results: dict[int, Result]) -> str:
    failed = [rank for rank, result in results.items() if result.problem]
    worst = results[failed[0]] if failed else max(results.values(), key=lambda result: result.error)
    figures = f"{worst.error:21.1e}{worst.limit:9.1e}" if worst.limit else " " * 30
    if failed:
        return f"{path:26}{figures}  FAILED on ranks {failed}: {worst.problem}; in training, {worst.cost}"
    return f"{path:26}{figures}  {'passed' if all(it.passed for it in results.values()) else 'not offered'}"
