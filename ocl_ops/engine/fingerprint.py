"""A digest of what a function will compute, which is the same in every process.

It is a pickle in which users' code is spelled out, with all that it refers to, and installed code
is named with its installation's stamp. Equal work may get two digests; different work never one.
"""

import dis
import hashlib
import os
import pickle
import sys
from collections.abc import Iterator
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

from ocl_ops.engine.execution import Origin
from ocl_ops.io.folder import Folder
from ocl_ops.io.trace import PACKAGE, is_installed

_PLAIN = frozenset({int, float, bool, bytes, tuple, list, dict, type(None)})
_DECODERS = ("numpy", "pyarrow", "PIL", "simplejpeg", "av", "pycocotools")
# These open files from C, unseen by a Trace, or find code by a name that is made as they run.
_UNTRACEABLE = frozenset(
    {"imread", "VideoCapture", "read_image", "decode_image", "read_file", "File", "load_file"}
    | {"safe_open", "InferenceSession", "read_table", "read_parquet", "memory_map", "Popen"}
    | {"subprocess", "globals", "exec", "import_module", "__import__"}
    | {"expandvars", "multiprocessing", "shelve"}
)
_ENVIRONMENT = frozenset({"environ", "getenv"})
_BOOKKEEPING = frozenset(
    {"__dict__", "__weakref__", "__slotnames__", "__dataclass_fields__", "__dataclass_params__"}
    | {"__annotations__", "__builtins__", "__loader__", "__spec__", "__file__", "__cached__"}
    | {"__path__", "__warningregistry__", "_abc_impl"}
)


def fingerprint(value: Any) -> tuple[str, set[Folder]] | None:
    """The digest and the Folders that the value holds, or None if it cannot be pinned down."""
    digest = hashlib.sha256(_own_code())
    pickler = _Describer(digest)
    try:
        pickler.dump(value)
    except Exception:  # Pickling runs other people's code, which may raise anything.
        return None
    if pickler.reads_environment:
        digest.update(repr(sorted((n, os.environ[n]) for n in pickler.variables)).encode())
    return digest.hexdigest()[:32], pickler.folders


class _Describer(pickle.Pickler):
    def __init__(self, digest: Any) -> None:
        super().__init__(SimpleNamespace(write=digest.update), protocol=4)
        self.folders: set[Folder] = set()
        self.variables: set[str] = set()
        self.reads_environment, self._environment = False, frozenset(os.environ)
        self._seen: dict[int, tuple[int, Any]] = {}

    def persistent_id(self, value: Any) -> Any:
        """What to pickle in a value's place, or None for the value itself."""
        if type(value) in _PLAIN:
            return None
        if type(value) is str:
            if value in self._environment:
                self.variables.add(value)
            return None
        if callable(value):
            self._check_callable(value)
        if isinstance(value, FunctionType | type | ModuleType):
            if id(value) in self._seen:
                return "again", self._seen[id(value)][0]
            self._seen[id(value)] = len(self._seen), value
            return self._function(value) if isinstance(value, FunctionType) else _namespace(value)
        if isinstance(value, Folder):
            self.folders.add(value)
            return "folder", str(value)
        if isinstance(value, CodeType):
            return self._code(value)
        return _stand_in(value)

    def _check_callable(self, value: Any) -> None:
        """Judge it by its own name, whatever name it was imported under."""
        module, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
        if module.partition(".")[0] == PACKAGE.name:
            return
        # A worker may have filled the cache from a file before any Trace began.
        if hasattr(value, "cache_clear"):
            raise pickle.PicklingError(f"{name} remembers what cannot be traced")
        if not module or _is_installed_module(module):
            self._check_names({name})

    def _check_names(self, names: set[str]) -> None:
        if found := names & _UNTRACEABLE:
            raise pickle.PicklingError(f"What {min(found)} reads cannot be traced")
        self.reads_environment |= bool(names & _ENVIRONMENT)

    def _function(self, function: FunctionType) -> Any:
        code = function.__code__
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        state = cells, function.__defaults__, function.__kwdefaults__, vars(function)
        if is_installed(code.co_filename):
            name = _installation(function.__globals__["__name__"]), code.co_qualname
            nested = "<" in code.co_qualname
            return (name, code.co_firstlineno, state) if nested else name
        names = {name for each in _with_nested(code) for name in each.co_names}
        used = [(n, function.__globals__[n]) for n in sorted(names & function.__globals__.keys())]
        return code, state, used, list(_imported_by(function))

    def _code(self, code: CodeType) -> Any:
        self._check_names(set(code.co_names))
        arguments = code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames
        return code.co_code, code.co_consts, code.co_names, code.co_exceptiontable, arguments


def _namespace(value: type | ModuleType) -> Any:
    """A class or a module: by name if it is installed, and otherwise by all that is in it."""
    module = value.__module__ if isinstance(value, type) else value.__name__
    name = getattr(value, "__qualname__", module)
    if _is_installed_module(module) and "<locals>" not in name:
        return _installation(module), name
    members = [(n, member) for n, member in vars(value).items() if n not in _BOOKKEEPING]
    return name, getattr(value, "__bases__", ()), members


def _stand_in(value: Any) -> Any:
    if isinstance(value, Origin):
        return "origin", value.kinds
    if type(value) in (set, frozenset):  # Their order differs from one process to the next.
        return "set", sorted(value, key=repr)
    if isinstance(value, MappingProxyType):
        return "mapping", dict(value)
    if isinstance(value, staticmethod | classmethod):
        return type(value), value.__func__
    if isinstance(value, property):
        return "property", value.fget, value.fset
    if isinstance(value, cached_property):
        return "property", value.func
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return "tensor", str(value.dtype), tuple(value.shape), data
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
    if wrapped and type(value).__module__.partition(".")[0] in ("functools", "numba"):
        # The one pickles as a bare name, and the other with a random id.
        return "wrapper", wrapped, getattr(value, "args", ()), getattr(value, "keywords", {})
    return None


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _imported_by(function: FunctionType) -> Iterator[Any]:
    """The modules that `import` statements inside a function load."""
    for code in _with_nested(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                package = function.__globals__.get("__package__")
                name = resolve_name("." * level.argval + step.argval, package)
                if _is_installed_module(name):
                    yield _installation(name)
                else:
                    __import__(name, fromlist=names.argval or ())
                    yield import_module(name), import_module(name.partition(".")[0])


def _is_installed_module(name: str) -> bool:
    top = name.partition(".")[0]
    if top == "__main__":
        return False
    return top in sys.builtin_module_names or is_installed(_location(top))


def _installation(module: str) -> tuple[str, float]:
    """Installing a package again, in any version, gives its files new dates."""
    location = _location(module.partition(".")[0])
    dated = os.path.exists(location) and not location.startswith(str(PACKAGE))
    return module, os.path.getmtime(location) if dated else 0


@cache
def _location(top: str) -> str:
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
    if spec is None:
        return ""
    places = spec.submodule_search_locations or [""]
    return "<frozen >" if spec.origin == "frozen" else spec.origin or next(iter(places))


@cache
def _own_code() -> bytes:
    digest = hashlib.sha256(repr([sys.version, *map(_installation, _DECODERS)]).encode())
    for path in sorted(Path(PACKAGE).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()
