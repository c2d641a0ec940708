"""Runs a callback once the trainer has imported a module, so that the probe never imports it first."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_waiting: dict[str, list[Callable[[], object]]] = {}


class _Watcher:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        execute = spec.loader.exec_module  # type: ignore[union-attr]

        def execute_and_notify(module: ModuleType) -> None:
            execute(module)
            # Some loaders serve many modules.
            if module.__name__ == name:
                vars(spec.loader).pop("exec_module", None)
                for callback in _waiting.pop(name, []):
                    callback()

        spec.loader.exec_module = execute_and_notify  # type: ignore[union-attr, method-assign]
        return spec


_watcher = _Watcher()


def when_imported(name: str, callback: Callable[[], object]) -> None:
    if name in sys.modules:
        callback()
        return
    _waiting.setdefault(name, []).append(callback)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def forget_all() -> None:
    _waiting.clear()
    if _watcher in sys.meta_path:
        sys.meta_path.remove(_watcher)
