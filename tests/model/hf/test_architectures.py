"""Every architecture trains as in transformers and exports as it came, or is refused for a known reason."""

import pytest

from tests.model.hf.architectures import ALL, verdict

REFUSED = {
    **dict.fromkeys(("inkling2", "inkling2_loop", "inkling2_text", "inkling2_loop_text", "xlstm"), "in bf16, though"),
    **dict.fromkeys(("cpmant", "prophetnet"), "depend on its rows' padding"),
    **dict.fromkeys(("paligemma", "xlnet"), "lets tokens see later ones"),
    "molmo2": "needs more than token ids",
    "shieldgemma2": "do not fit its config.json",  # transformers cannot load what it saves of it.
}


@pytest.mark.sweep
@pytest.mark.parametrize("family", ALL)
def test_an_architecture(tmp_path, family):
    result = verdict(tmp_path, family)
    if result.startswith("not checked"):
        pytest.skip(result)
    if family in REFUSED:
        assert REFUSED[family] in result
    else:
        assert result == "matches"
