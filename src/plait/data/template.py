"""`--chat-template`: a copy of a model's config and tokenizer files, with another template in place of its own."""

import json
import shutil
from pathlib import Path
from typing import Any

from plait.data.cache import cached, digest_of_file
from plait.data.chat import ChatTemplate
from plait.data.rows import RowError
from plait.data.tokenizer import load_tokenizer, tokenizer_identity
from plait.errors import Notify, PlaitError
from plait.model.source import Commits, description_files, find_model

_MAIN, _OTHERS = "chat_template.jinja", "additional_chat_templates"
_REMEDY = "give a .jinja file, or the Hub id or folder of a model that has a chat template"


def with_template(model_folder: Path, source: str, notify: Notify, commits: Commits | None = None) -> Path:
    """The folder of the copy. Tokenizing and saving both read it, so a checkpoint gives the tokens that it saw."""
    templates = _read_templates(source, commits)
    files = description_files(model_folder)
    files = {name: path for name, path in files.items() if not is_template_file(name)}

    def build(folder: Path) -> dict[str, Any]:
        for name, path in files.items():
            shutil.copyfile(path, folder / name)
        for name, text in templates.items():
            path = folder / (_MAIN if name == "default" else f"{_OTHERS}/{Path(name).name}.jinja")
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, "utf-8")
        if "chat_template" in (settings := _read_json(folder / "tokenizer_config.json")):
            del settings["chat_template"]  # Some tools would still read it.
            _write_json(folder / "tokenizer_config.json", settings)
        return {"unknown_ending": _stop_at_end_of_turn(folder)}

    if not (tokenizer := tokenizer_identity(model_folder)):
        raise PlaitError(f"--chat-template needs a tokenizer and {model_folder} has none; add its files")
    try:
        digests = {name: digest_of_file(path) for name, path in files.items()}
        folder, summary = cached("template", [tokenizer, digests, templates], build)
    except RowError as error:
        raise PlaitError(f"--chat-template {source}: {error}") from None
    if ending := summary["unknown_ending"]:
        notify(
            f"warning: --chat-template ends a turn with {ending!r}, which holds no special token of this model, "
            "so generation will not stop there by itself; end a turn with {{ eos_token }} instead"
        )
    return folder


def is_template_file(name: str) -> bool:
    return name.startswith(("chat_template.", _OTHERS))


def _read_templates(source: str, commits: Commits | None) -> dict[str, str]:
    """By name, as a model may have others beside the default, such as one for tools."""
    path = Path(source).expanduser()
    try:
        if path.suffix.lower() in (".jinja", ".jinja2", ".j2"):
            templates = {"default": path.read_text("utf-8-sig")}
        elif path.is_file():
            raise PlaitError(f"--chat-template {source} is another kind of file; {_REMEDY}")
        else:
            templates = templates_of(path if path.is_dir() else find_model(source, weights=False, commits=commits))
    except PlaitError as error:
        raise PlaitError(str(error).replace("--model", "--chat-template")) from None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise PlaitError(f"cannot read --chat-template {source}: {error}; {_REMEDY}") from None
    if not templates.get("default"):
        raise PlaitError(f"--chat-template {source} has no chat template; {_REMEDY}")
    return templates


def templates_of(folder: Path) -> dict[str, str]:
    files = {path.stem: path for path in sorted(folder.glob(f"{_OTHERS}/*.jinja"))} | {"default": folder / _MAIN}
    if templates := {name: path.read_text("utf-8-sig") for name, path in files.items() if path.is_file()}:
        return templates
    older = _read_json(folder / "chat_template.json") | _read_json(folder / "tokenizer_config.json")
    held = older.get("chat_template") or []
    return {"default": held} if isinstance(held, str) else {it["name"]: it["template"] for it in held}


def _stop_at_end_of_turn(folder: Path) -> str | None:
    """Make generation stop where the template ends a turn. Returns that ending instead if no token stands for it."""
    tokenizer = load_tokenizer(folder)
    template = ChatTemplate(tokenizer)
    if template.stop_token is None:
        return template.ending or "nothing"
    path = folder / "generation_config.json"
    config = _read_json(folder / "config.json")
    generation = _read_json(path) or {key: config[key] for key in ("bos_token_id", "eos_token_id") if key in config}
    stops = generation.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if (stop := tokenizer.convert_tokens_to_ids(template.stop_token)) not in stops:
        generation.pop("_from_model_config", None)  # It lets config.json overrule this file.
        _write_json(path, generation | {"eos_token_id": [*stops, stop]})
    return None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise PlaitError(f"cannot read {path}: {error}") from None


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
