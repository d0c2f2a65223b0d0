"""Where a user's model comes from, and how it gets onto a device."""

import io
import pickle
import pkgutil
import sys
import traceback
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module, util
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from ray import cloudpickle

from ocl_ops.engine.imports import WithImports
from ocl_ops.errors import ModelError, OclOpsError, SettingError
from ocl_ops.io.folder import local_path

Factory = Callable[[], Any]

_LONGEST_CAUSE = 400


def load_model(factory: Factory, device: torch.device) -> Any:
    """What the factory makes, in eval mode on the device."""
    with blaming_model("The model could not be loaded"):
        made = factory()
        if isinstance(made, torch.export.ExportedProgram):
            from torch.export.passes import move_to_device_pass

            made = move_to_device_pass(made, device).module()
        if isinstance(made, torch.jit.ScriptModule) and device.type != "cpu":
            # Frozen weights and traced tensors are constants, which only loading can place.
            torch.jit.save(made, saved := io.BytesIO())
            made = torch.jit.load(io.BytesIO(saved.getvalue()), device)  # type: ignore[no-untyped-call]
        if isinstance(made, torch.nn.Module):
            made.to(device)
            with suppress(NotImplementedError):  # An exported module's mode is fixed.
                made.eval()
            _refuse_training(made)
    if not callable(made):
        raise ModelError(
            f"model_factory returned a {type(made).__name__}, which cannot be called. Return "
            "the model itself, with its weights loaded."
        )
    return made


def _refuse_training(module: torch.nn.Module) -> None:
    """An exported graph holds its mode in its operators' arguments, where eval() does not reach."""
    graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        if (schema := getattr(node.target, "_schema", None)) is None:
            continue
        names = (argument.name for argument in schema.arguments)
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        training = any(map(given.get, ("train", "training", "use_input_stats")))
        matters = any(map(given.get, ("p", "dropout", "running_mean")))
        if (training and matters) or given.get("dropout_p"):
            raise ModelError(
                f"The model was exported in train mode, as its {schema.name} shows, and cannot "
                "leave it. Export it again after model.eval()."
            )


@contextmanager
def blaming_model(what: str) -> Iterator[None]:
    """Turn an exception in the user's code into one line, with its traceback as a note."""
    try:
        yield
    except OclOpsError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        if len(cause) > _LONGEST_CAUSE:  # TorchScript puts its source first and the reason last.
            cause = f"{cause[: _LONGEST_CAUSE // 2]} ... {cause[-_LONGEST_CAUSE // 2 :]}"
        blame = ModelError(f"{what}: {type(error).__name__}: {cause}.")
        blame.add_note(traceback.format_exc())
        raise blame from None


def as_factory(given: Any) -> Factory:
    """A factory for a factory, a model, a saved program's path, or "module:name"."""
    if isinstance(given, torch.nn.Module | torch.export.ExportedProgram):
        return lambda: given
    if isinstance(given, str | PathLike):
        return _named_factory(str(given))
    if not callable(given):
        raise SettingError(
            f"model_factory must be a function that returns the model, not {type(given).__name__}."
        )
    return given  # type: ignore[no-any-return]


def shipped(factory: Factory) -> Factory:
    """The factory as bytes that it unpacks itself, so that trouble on either side is one line."""
    with blaming_model("model_factory cannot be sent to the actors; give it as 'file.py:function'"):
        return partial(_unpacked, cloudpickle.dumps(WithImports(factory)))


def _unpacked(data: bytes) -> Any:
    return pickle.loads(data)()


def _named_factory(given: str) -> Factory:
    if (path := local_path(given, reading=True)).is_file() and path.suffix != ".py":
        return partial(_saved_loader(path), path)
    module, _, name = given.rpartition(":")
    if module.endswith(".py") and (path := local_path(module, reading=True)).is_file():
        return partial(_from_file, path, name)
    if module and not module.endswith(".py"):
        return partial(_imported, str(Path.cwd()), given)
    raise SettingError(
        f"Cannot find the model {given!r}. Give 'package.module:function', 'file.py:function' or "
        "the path of a file from torch.export.save."
    )


def _saved_loader(path: Path) -> Callable[[Path], Any]:
    """Both formats are zip files, as a state dict is, and suffixes are used loosely."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        members = {name.rpartition("/")[2] for name in archive.namelist()}
        if "constants.pkl" in members:
            return _scripted
        if "archive_format" in members:
            return _exported
    raise SettingError(
        f"{path} is not an exported program or TorchScript. Save the model with torch.export.save, "
        "or name a function that builds it and loads its weights, as 'file.py:function'."
    )


def _scripted(path: Path) -> Any:
    with suppress(ImportError):  # It registers the operators that its detectors call.
        import_module("torchvision")
    return torch.jit.load(path, map_location="cpu")  # type: ignore[no-untyped-call]


def _exported(path: Path) -> Any:
    with path.open("rb") as file:  # Given a name, torch insists on ".pt2".
        return torch.export.load(file)


def _imported(folder: str, name: str) -> Any:
    sys.path.insert(0, folder)
    return _built(pkgutil.resolve_name(name))


def _from_file(path: Path, name: str) -> Any:
    """Under a private name, since the file's own may be taken, or not be one that imports."""
    sys.path.insert(0, str(path.parent))
    spec: Any = util.spec_from_file_location("_ocl_ops_model", path)
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return _built(attrgetter(name)(module))


def _built(found: Any) -> Any:
    return found if isinstance(found, torch.nn.Module) else found()
