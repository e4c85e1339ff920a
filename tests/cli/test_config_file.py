"""Settings in YAML, as people write them and as they should not."""

import codecs

import pytest

from plait.cli.flags import Parser, add_flags, read_settings
from plait.config.train import TrainConfig
from plait.errors import PlaitError

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def read(tmp_path):
    def read(text):
        (path := tmp_path / "run.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        parser = Parser()
        add_flags(parser, TrainConfig)
        return read_settings(parser.parse_args([str(path), "--output-dir", "run"]), TrainConfig)

    return read


def nested_aliases(first, each):
    levels = [f"&a{n} " + (each.format(", ".join([f"*a{n - 1}"] * 9)) if n else first) for n in range(10)]
    return f"data: [{', '.join(levels)}]"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("seq_len: 512", "seq_len: 1024"),
        ("seq_len: 512", "seq-len: 1024"),
        ("seq_len: 512", "'seq_len': 512"),
        ("shuffle: true", "no-shuffle: true"),
    ],
)
def test_a_setting_given_twice_is_refused_with_both_lines(read, first, second):
    with pytest.raises(PlaitError, match=r"run.yaml gives \w+ twice, as `\S+` on line 1 and `\S+` on line 3"):
        read(f"{first}\ndata: rows\n{second}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(nested_aliases("[x]", "[{}]"), "aliases in .* add over 1 MiB", id="lists"),
        pytest.param(nested_aliases("{seed: 1}", "{{<<: [{}]}}"), "aliases in .* add over 1 MiB", id="merges"),
        pytest.param(f"data: [&a {'x' * 9999}{', *a' * 999}]", "aliases in .* add over 1 MiB", id="long-text"),
        pytest.param("data: &a [*a]", "holds itself", id="cycle"),
        pytest.param("data:\n" + "- " * 2000, "nested too deeply", id="deep"),
        pytest.param(b" " * (17 << 20), "too large for settings", id="large"),
        pytest.param("data: [" + "[1], " * 999 + "]", "valid string", id="many-mistakes"),
        pytest.param("data: rows\nseed: [" + "1, " * 999 + "]", "valid integer", id="long-mistake"),
        pytest.param("seed: !!int many", "many", id="tag"),
        pytest.param("data: rows\n\tseed: 1", "line 2", id="tab"),
        pytest.param("data: rows\nseed:\xa01\ndp: 1", "no-break space", id="pasted"),
    ],
)
def test_a_bad_file_gets_one_short_message(read, text, expected):
    with pytest.raises(PlaitError, match=expected) as raised:
        read(text)
    assert len(str(raised.value)) < 1000


def test_ordinary_aliases_and_merges_work(read):
    config = read("<<: {seq-len: 64, seed: 1}\nseq_len: 128\ndata: &rows [a, b]\neval_data: *rows")
    assert (config.seq_len, config.seed, config.data, config.eval_data) == (128, 1, ["a", "b"], ["a", "b"])


def test_a_value_means_what_it_would_as_a_flag(read):
    config = read("data: 2026-13-45\nseq_len: 0512\nmax_steps: 1_000\nmodel: owner/name#v1 # pinned")
    assert (config.data, config.seq_len, config.max_steps, config.model) == (["2026-13-45"], 512, 1000, "owner/name#v1")


@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")])
def test_files_from_windows(read, mark, encoding):
    assert read(mark + "data: données\r\nseed: 1\r\n".encode(encoding)).data == ["données"]
