"""FSDP2 (`fully_shard`), which swaps a module's parameters for gathered ones while it runs."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module


class Managed(NamedTuple):
    sharded: Tensor
    data_dimensions: int
    state: Any

    def gathered(self) -> Tensor | None:
        """The parameter that receives this rank's own gradient, unless part of that is kept elsewhere."""
        if self.state.unsharded_accumulated_grad is not None:
            return None
        return getattr(self.state, "_unsharded_param", None)


def managed_by(module: Module) -> Iterator[tuple[Module, str, Managed]]:
    """Each parameter that `module` shards, with the module and attribute that hold it."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if not isinstance(module, getattr(fsdp, "FSDPModule", ())):
        return
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    for group in groups:
        for parameter in group.fsdp_params:
            managed = Managed(parameter.sharded_param, parameter.mesh_info.mesh.ndim, parameter)
            where = parameter._module_info
            owners = [where.module, *where.shared_modules]
            for owner, attribute in zip(owners, [where.param_name, *where.shared_param_names], strict=True):
                yield owner, attribute, managed
