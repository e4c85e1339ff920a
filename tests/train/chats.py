"""Real dialogues: the English ones of the ChatterBot corpus."""

from importlib.resources import files

import yaml

from tests.train.runs import write_rows


def write_chats(path):
    chats = []
    for file in sorted((files("chatterbot_corpus") / "data" / "english").iterdir()):
        for turns in yaml.load(file.read_bytes(), yaml.BaseLoader)["conversations"]:
            pairs = zip(["user", "assistant"] * (len(turns) // 2), turns, strict=False)
            if isinstance(turns, list) and len(turns) > 1:
                chats.append({"messages": [{"role": role, "content": text} for role, text in pairs]})
    return write_rows(path, chats)
