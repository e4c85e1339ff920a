"""`make test-kernels` runs this folder once for each card and each torch. It needs a CUDA build, and no device."""

import pytest
import torch

from tests.kernels.offline import SHARED_MEMORY, OfflineGpu


def pytest_addoption(parser):
    # One card to a process, since Triton remembers what it has learnt of device 0.
    parser.addoption("--sm", type=int, choices=SHARED_MEMORY, default=90, help="the compute capability to compile for")


@pytest.fixture(scope="session")
def card(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield OfflineGpu(request.config.getoption("sm"))


def pytest_terminal_summary(terminalreporter, config):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    ratios = {}
    for report in reports:
        for kernel, ratio in report.user_properties:
            ratios.setdefault(kernel, []).append(ratio)
    terminalreporter.section(f"bytes moved over the least possible, sm_{config.option.sm}, torch {torch.__version__}")
    for kernel, each in ratios.items():
        terminalreporter.line(f"{kernel:<28}{min(each):.3f} to {max(each):.3f}")
