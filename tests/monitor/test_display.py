import io
import math
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from plait.monitor.display import Display, format_duration
from tests.monitor.records import step_record

AWKWARD = "[bold]resumed from step 3[/bold] :smile:\t" + "long " * 60


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


def shown(stream):
    """What has been flushed."""
    return stream.buffer.getvalue().decode()


def test_a_pipe_gets_one_plain_flushed_line_for_each_step(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    with Display(62) as display:
        display.notice(AWKWARD)
        display.notice("café")
        display.step(step_record(1, step_time=120.0))
        display.step(step_record(2, mfu=None, loss=math.nan, grad_norm=None, skipped=True))
        display.step(step_record(62, loss=1.0, grad_norm=250.0, eval_loss=2.0, eval_perplexity=7.389))
        assert shown(sys.stdout).split("\n") == [
            AWKWARD,
            "caf\\xe9",
            "step 1/62  loss 9.0000  grad norm 0.500  lr 3.00e-04  tokens/s 2,048  MFU 42.5%  memory 3.00 GiB"
            "  2h 02m left",
            "step 2/62  loss nan  grad norm -  lr 3.00e-04  tokens/s 2,048  memory 3.00 GiB  2m 00s left  skipped",
            "step 62/62  loss 1.0000  grad norm 250  lr 3.00e-04  tokens/s 2,048  MFU 42.5%  memory 3.00 GiB",
            "eval at step 62: loss 2.0000, perplexity 7.39",
            "",
        ]


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_terminal_gets_a_live_display_with_notices_above_it(monkeypatch, encoding):
    terminal = Terminal(io.BytesIO(), encoding=encoding)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys, "stdout", terminal)
    with Display(2000) as display, ThreadPoolExecutor(2) as pool:
        notices = pool.map(display.notice, [AWKWARD] * 5)
        for step in range(1, 1001):
            display.step(step_record(step, loss=math.inf if step == 7 else 5 - step / 250))
        list(notices)
        assert shown(terminal).count(AWKWARD + "\n") == 5
    last_frame = re.sub(r"\x1b\[[0-9;?]*\w", "", shown(terminal).rpartition("\x1b[2K")[2])
    for figure in ("step 1,000/2,000", "33m 20s left", "1.0000", "2,048", "42.5%", "3.00 GiB"):
        assert figure in last_frame
    assert bool(re.search("█[▁-█]{30}▁", last_frame)) == (encoding == "utf-8")
    assert sys.stdout is terminal


def test_a_run_outlives_the_reader_of_its_output_and_the_records_need_no_torch():
    script = (
        "import sys, plait.monitor.trackers, plait.monitor.display as d\n"
        "with d.Display(1) as display: display.notice('one'); display.notice('two')\n"
        "sys.exit('torch' in sys.modules)"
    )
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-c", script], stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_durations_carry_into_the_next_unit():
    assert [format_duration(seconds) for seconds in (0.2, 59.6, 3599.9, 90000)] == ["0s", "1m 00s", "1h 00m", "1d 01h"]
