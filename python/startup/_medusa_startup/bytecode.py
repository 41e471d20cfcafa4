"""Carries the bytecode of modules that have no valid .pyc file, as in an image built without them.

A recording start appends what it has to compile to a pack. A later start that has to compile
looks there first. An entry is found by a digest of the source, so it cannot be stale, and has a
checksum, so a damaged one is compiled again.

A program's own modules may hold secrets, so their code is masked with a key that is made from the source.

No .pyc file holds the methods that `dataclasses` writes and compiles for each class. A second pack carries
those.
"""

import _imp
import marshal
import os
import sys
from _frozen_importlib_external import MAGIC_NUMBER, SourceFileLoader
from _sha3 import shake_128

from _medusa_startup import loading
from _medusa_startup.pack import Pack, digest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, ModuleType
    from typing import Any

_OPTIONS = MAGIC_NUMBER + f"{sys.flags.optimize} {'no_debug_ranges' in sys._xoptions}".encode()


def _is_installed(path: str) -> bool:
    return "-packages/" in path or path.startswith(os.path.dirname(os.__file__) + "/")


def _masked(data: bytes, secret: bytes) -> bytes:
    """Masks the data, or unmasks it. Only someone who has `secret` can do either."""
    mask = shake_128(secret).digest(len(data))
    return (int.from_bytes(data, "little") ^ int.from_bytes(mask, "little")).to_bytes(len(data), "little")


class _Found(Exception):
    """Carries the code out of Python's loader, which would go on to write a .pyc file."""


def carry_modules(path: str, is_recording: bool) -> None:
    if not is_recording and not os.path.exists(path):
        return
    pack = Pack(path)
    usual_way, usual_compiler = SourceFileLoader.get_code, SourceFileLoader.source_to_code

    class CarryingLoader(SourceFileLoader):
        def source_to_code(self, data: bytes, path: str) -> "CodeType":  # type: ignore[override]
            is_open = _is_installed(path)
            identity = b"%b %d %b" % (_OPTIONS, is_open, data)
            key = digest(identity)
            if (carried := pack.find(key)) is not None:
                code: CodeType = marshal.loads(carried if is_open else _masked(carried, identity))
                _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]
                raise _Found(code)
            code = usual_compiler(self, data, path)
            if is_recording:
                compiled = marshal.dumps(code)
                pack.add(key, compiled if is_open else _masked(compiled, identity))
            return code

    def get_code(loader: SourceFileLoader, fullname: str) -> "CodeType | None":
        # Test runners and type checkers put in compilers of their own, which make other code.
        is_usual = type(loader) is SourceFileLoader and SourceFileLoader.source_to_code is usual_compiler
        if is_usual and not vars(loader).keys() & {"source_to_code", "get_data"}:
            loader = CarryingLoader(loader.name, loader.path)
        try:
            return usual_way(loader, fullname)
        except _Found as found:
            code: CodeType = found.args[0]
            return code

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]


def carry_dataclasses(path: str, is_recording: bool) -> None:
    pack = Pack(path)

    def compiled(source: str, is_open: bool) -> "CodeType":
        identity = b"%b %d %b" % (_OPTIONS, is_open, source.encode(errors="surrogatepass"))
        key = digest(identity)
        if (carried := pack.find(key)) is not None:
            code: CodeType = marshal.loads(carried if is_open else _masked(carried, identity))
        else:
            code = compile(source, "<string>", "exec")
            if is_recording:
                data = marshal.dumps(code)
                pack.add(key, data if is_open else _masked(data, identity))
        return code

    def shadow_exec(dataclasses: "ModuleType") -> None:
        def execute(source: "Any", global_names: "Any" = None, local_names: "Any" = None) -> None:
            if isinstance(source, str) and global_names is not None:
                source = compiled(source, _is_installed(str(global_names.get("__file__"))))
            exec(source, vars(dataclasses) if global_names is None else global_names, local_names)

        vars(dataclasses).setdefault("exec", execute)

    if is_recording or os.path.exists(path):
        loading.after("dataclasses", shadow_exec)
