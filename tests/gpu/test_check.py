import ast
from pathlib import Path

from tests.gpu import check
from tests.gpu.check import Check


def python(name, code):
    return Check(name, ["-c", code])


def test_it_goes_on_past_a_failure_and_a_hang_and_reports_all_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "LONGEST_SHARE", 0.02)
    shared = [python("hangs", "import time; time.sleep(600)"), python("fails", "raise SystemExit('a ' + 'reason')")]
    assert not check.run_all(shared, [python("passes", "print(6 * 7)")], 200, 2, tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    rows = [line.split(" | ")[:2] for line in text.splitlines()[4:7]]
    assert rows == [["| hangs", "OUT OF TIME"], ["| fails", "FAILED"], ["| passes", "passed"]]
    assert {"a reason", "42"} < set(text.splitlines())


def test_a_check_that_finds_no_time_left_does_not_count_as_passed(tmp_path):
    assert not check.run_all([python("late", "")], [], 0, 1, tmp_path / "report.md")
    assert "| late | NOT RUN |" in (tmp_path / "report.md").read_text()


def test_bad_news_fails_a_check_that_exits_with_0(tmp_path):
    assert check.run_all([python("good", "print('FAILED')")], [], 200, 1, tmp_path / "report.md")
    assert not check.run_all([Check("bad", ["-c", "print('FAILED')"], "FAILED")], [], 200, 1, tmp_path / "report.md")


def test_the_tests_that_it_names_exist():
    for path, _, name in (named.partition("::") for paths in check.TESTS.values() for named in paths):
        assert Path(check.ROOT, path).exists()
        if name:
            assert name in [getattr(node, "name", "") for node in ast.parse(Path(check.ROOT, path).read_text()).body]
