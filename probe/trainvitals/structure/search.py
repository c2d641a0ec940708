"""Finds the modules that own an optimizer's parameters."""

import gc

from torch.nn import Module

from trainvitals import private
from trainvitals.layouts import fsdp1, fsdp2


def find_roots(wanted: set[int], likely: list[Module]) -> list[Module]:
    """The fewest outermost modules that hold the `wanted` parameters.

    `likely` modules are tried first, in order. Only if none of them holds all is the heap searched,
    which also finds models that were copied or unpickled.
    """
    for module in likely:
        if wanted <= _parameter_ids(module):
            return [module]
    # type() rather than isinstance, which would ask lazy proxies for their __class__.
    modules = [item for item in gc.get_objects() if issubclass(type(item), Module)]
    modules = [module for module in (*likely, *modules) if "_modules" in vars(module)]
    nested = {id(child) for module in modules for _, child in private.children(module)}
    held = {id(module): (module, _parameter_ids(module)) for module in modules if id(module) not in nested}
    roots = []
    while held:
        root, ids = max(held.values(), key=lambda pair: (len(pair[1] & wanted), -len(pair[1])))
        if not ids & wanted:
            break
        roots.append(root)
        wanted = wanted - ids
    return roots


def _parameter_ids(root: Module) -> set[int]:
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
