"""Finds the modules that own an optimizer's parameters."""

import gc

from torch.nn import Module, ModuleDict, ModuleList

from trainvitals import private
from trainvitals.layouts import fsdp1, fsdp2


def find_roots(wanted: set[int], likely: list[Module], thorough: bool) -> list[Module]:
    """The fewest outermost modules that hold the `wanted` parameters.

    `likely` modules are tried first, in order. If none of them holds all, a `thorough` search goes
    through the heap, which also finds models that were copied or unpickled.
    """
    for module in likely:
        if wanted <= parameter_ids(module):
            return [module]
    # type() rather than isinstance, which would ask lazy proxies for their __class__.
    modules = [item for item in gc.get_objects() if issubclass(type(item), Module)] if thorough else []
    modules = [module for module in (*likely, *modules) if "_modules" in vars(module)]
    nested = {id(child) for module in modules for _, child in private.children(module)}
    held = {id(module): (module, parameter_ids(module)) for module in modules if id(module) not in nested}
    roots = []
    while held:
        root, ids = max(held.values(), key=lambda pair: (len(pair[1] & wanted), -len(pair[1])))
        if not ids & wanted:
            break
        roots.append(_without_holders(root, ids & wanted))
        wanted = wanted - ids
    return roots


def _without_holders(root: Module, wanted: set[int]) -> Module:
    """A module that has no forward, such as an EMA helper, only keeps the model."""
    if type(root).forward is Module.forward:
        for _, child in private.children(root):
            if wanted <= parameter_ids(child) and not isinstance(child, ModuleList | ModuleDict):
                return _without_holders(child, wanted)
    return root


def parameter_ids(root: Module) -> set[int]:
    ids, seen, pending = set[int](), set[int](), [root]
    while pending:
        module = pending.pop()
        if id(module) not in seen and "_modules" in vars(module):
            seen.add(id(module))
            ids.update(map(id, private.own_parameters(module).values()))
            ids.update(id(managed.sharded) for _, _, managed in fsdp2.managed_by(module))
            ids.update(id(packed.tensor) for packed in fsdp1.packed_by(module))
            pending += (child for _, child in private.children(module))
    return ids
