"""Exports, and how they differ from the models that they came from."""

import itertools

from safetensors.torch import load_file, save_file

from plait.checkpoint.format.tensor_file import bytes_of
from plait.cli.main import main
from tests.checkpoint.states import contents

_numbers = itertools.count()


def export(location, *flags, parent=None):
    out = (parent or location.parent) / f"export-{next(_numbers)}"
    assert main(["checkpoint", "export", str(location), str(out), *flags]) == 0
    return out


def is_weights(name):
    return name.startswith("model") and ".safetensors" in name


def tensors_in(folder):
    return {key: it for path in sorted(folder.glob("model*.safetensors")) for key, it in load_file(path).items()}


def add_tensors(model, tensors):
    save_file(load_file(model / "model.safetensors") | tensors, model / "new", {"format": "pt"})
    (model / "new").replace(model / "model.safetensors")
    return model


def unlike_source(exported, source):
    """The first few tensors and files that are not in both, or that differ in any bit."""

    def everything(folder):
        tensors = {key: (it.dtype, it.shape, bytes(bytes_of(it.flatten()))) for key, it in tensors_in(folder).items()}
        files = {name: data for name, data in contents(folder).items() if not is_weights(name)}
        return files | tensors

    ours, theirs = everything(exported), everything(source)
    return [name for name in sorted(ours | theirs) if ours.get(name) != theirs.get(name)][:5]
