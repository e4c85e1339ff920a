"""Jobs that fail, stop, restart and run side by side."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from plait.monitor.metrics import read_events
from plait.train import preflight
from tests.train import hooks
from tests.train.runs import assert_bit_equal

ENDLESS = ("--max-steps", "100000", "--flash-steps", "1")


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


@contextmanager
def started(run, *words):
    """A Python command in a session of its own, once it has finished a step of the run."""
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    job = subprocess.Popen([sys.executable, *words, *run.words, *ENDLESS], start_new_session=True, **pipes)
    try:
        await_step(run, job, 1)
        yield job
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.communicate(timeout=60)


def await_step(run, job, step):
    until(lambda: len(run.metrics) >= step or job.poll() is not None)
    assert job.poll() is None, job.stderr.read()


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("raise", ["rank 1 failed", "a planted fault"]),
        ("SIGKILL", ["rank 1 was killed by SIGKILL"]),
        ("SIGSTOP", ["rank 1 froze"]),
        ("hang", ["rank 0 failed", "Timed out"]),
    ],
)
def test_the_first_failure_ends_the_job_and_is_named(new_run, capfd, how, expected):
    run = new_run("--max-steps 4 --sharding 2 --ddp-timeout 8")
    assert run.status(hooks=[partial(hooks.misbehave, 1, 2, how)]) == 1
    error = capfd.readouterr().err
    assert all(text in error for text in expected), error
    assert error.count("Traceback") <= 1
    (server,) = (child for child in psutil.Process().children() if "forkserver" in " ".join(child.cmdline()))
    assert all(map(gone, server.children()))


def test_a_job_restarts_by_itself_and_ends_as_an_unbroken_one(new_run, tmp_path, capfd):
    flags = "--max-steps 5 --pp 2 --sharding 2"
    crash = partial(hooks.misbehave, 2, 4, "SIGKILL", once=tmp_path / "crashed")
    restarted = new_run(flags).train("--max-restarts 1 --flash-steps 1", [crash])
    output = capfd.readouterr().out
    assert "restart 1 of 1" in output
    assert "resumed from step 2" in output or "resumed from step 3" in output
    assert_bit_equal(new_run(flags).train(), restarted)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_to_one_rank_makes_all_save_the_same_step(new_run, name):
    flags = "--max-steps 5 --pp 2"
    run = new_run(flags).train(hooks=[partial(hooks.misbehave, 1, 2, name)])
    assert [path.name for path in run.folder.glob("checkpoint-*")] == ["checkpoint-2"]
    assert_bit_equal(new_run(flags).train(), run.train())


def test_each_signal_to_the_whole_job_saves_and_the_resumes_are_exact(new_run):
    def steps_at(kind):
        return [event["step"] for event in read_events(run.folder) if event["kind"] == kind]

    def stop_leg(leg, number):
        until(lambda: len(steps_at("start")) > leg or job.poll() is not None)
        await_step(run, job, steps_at("start")[-1] + 1)
        os.killpg(job.pid, number)

    # One process runs the command three times over, since importing torch takes longer than the rest.
    thrice = "import sys; from plait.cli.main import main; sys.exit(main() or main() or main())"
    # Under nohup the job would inherit an ignored SIGHUP, and rightly go on ignoring it.
    thrice = f"import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); {thrice}"
    run = new_run("--sharding 2")
    with started(run, "-c", thrice) as job:
        for leg, number in enumerate((signal.SIGTERM, signal.SIGINT, signal.SIGHUP)):
            stop_leg(leg, number)
        assert job.wait(120) == 0
    stops = steps_at("stop")
    assert [0, *stops] == [*steps_at("start"), len(run.metrics)]
    assert all((run.folder / f"checkpoint-{step}").is_dir() for step in stops)
    flags = f"--max-steps {len(run.metrics) + 1}"
    assert_bit_equal(new_run("--sharding 2").train(flags), run.train(flags))


def test_a_running_job_keeps_to_loopback_and_its_folder_and_dies_with_its_launcher(new_run, capfd):
    run = new_run("--sharding 2")
    with started(run, "-m", "plait") as job:
        family = psutil.Process(job.pid).children(recursive=True)
        sockets = [one for process in family for one in process.net_connections() if one.status == "LISTEN"]
        assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
        assert run.status("--max-steps 1") == 1
        assert "another job is running" in capfd.readouterr().err
        assert len(new_run("--sharding 2").train("--max-steps 1").metrics) == 1
        job.kill()
        until(lambda: all(map(gone, family)))
    run.train(f"--max-steps {len(run.metrics) + 1}")
    assert "resumed from step" in capfd.readouterr().out


def test_tokenizing_may_outlast_the_collective_timeout(new_run, monkeypatch):
    prepare = preflight.prepare
    monkeypatch.setattr(preflight, "prepare", lambda *args: time.sleep(5) or prepare(*args))
    assert len(new_run("--max-steps 1 --sharding 2 --ddp-timeout 4").train().metrics) == 1


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved --vpp 2", "zero-bubble"])
def test_the_trace_shows_reductions_starting_under_the_last_gradients(new_run, schedule):
    run = new_run(f"--max-steps 3 --pp 2 --sharding 2 --profile --schedule {schedule}").train()
    events = [
        event for event in json.loads((run.folder / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"
    ]
    assert {event["args"]["step"] for event in events} >= {2, 3}
    assert min(event["args"]["step"] for event in events) == 2
    for rank in range(4):
        step = [event for event in events if event["pid"] == rank and event["args"]["step"] == 2]
        assert ("weight_grad" in {event["name"] for event in step}) == (schedule == "zero-bubble")
        for chunk in range(rank // 2, 4 if "vpp" in schedule else 2, 2):
            mine = [event for event in step if event["args"].get("chunk") == chunk]
            last_gradient = max(e["ts"] + e["dur"] for e in mine if e["name"] in ("backward", "weight_grad"))
            starts = [event["ts"] for event in mine if event["name"] == "reduce"]
            if chunk == 3:  # Stage 1 reduces its later chunk one backward pass late.
                later = [e for e in step if e["name"] == "backward" and e["ts"] >= last_gradient]
                first, second = sorted(later, key=lambda event: event["ts"])[:2]
                assert first["ts"] + first["dur"] <= min(starts) <= max(starts) <= second["ts"]
            else:
                assert max(starts) < last_gradient
            assert sum(event["name"] == "forward" for event in mine) == 3
            assert any(event["name"] == "gather" for event in mine)


def test_the_trace_has_the_chosen_steps_and_every_collective_and_outlasts_a_resume(new_run):
    run = new_run("--max-steps 4 --tp 2 --sep 2 --global-batch-size 1 --profile-steps 2 2").train("--stop-at-step 3")
    events = json.loads((run.train().folder / "trace.json").read_text())["traceEvents"]
    assert {event["args"]["step"] for event in events if event["ph"] == "X"} == {2}
    inner = {"tp.all_gather", "tp.reduce_scatter", "sep.all_to_all", "world.exchange", "world.all_reduce"}
    assert {event["name"] for event in events} >= inner
    assert not inner & run.metrics[1]["seconds"].keys()


def test_a_trace_that_cannot_be_written_costs_nothing(new_run, capfd):
    run = new_run("--max-steps 2 --profile")
    (run.folder / "trace.json").mkdir(parents=True)
    assert run.train().checkpoint.is_dir()
    assert "could not write the trace" in capfd.readouterr().out


def test_one_ranks_refusal_ends_all_the_ranks_of_an_outside_job_with_one_message(new_run):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [Path(sys.executable).with_name("plait"), *new_run(flags).words],
            env=os.environ | address | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, flags in enumerate(["", "--data ./only-on-the-other-machine.jsonl"])
    ]
    try:
        errors = "".join(rank.communicate(timeout=120)[1] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, 1]
    assert errors.count("plait: ") == 1
    assert "only-on-the-other-machine" in errors
