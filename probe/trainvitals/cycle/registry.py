"""The live optimizers and the models that they train. Holds neither alive."""

import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from msgspec import structs
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trainvitals import devices, notices, private
from trainvitals.cycle.trainee import Trainee, parameters_of
from trainvitals.layouts import dtensor
from trainvitals.layouts.holding import Holding
from trainvitals.layouts.survey import Declared, Survey, survey, synchronises
from trainvitals.layouts.world import rank_and_world_size
from trainvitals.protocol.frames import Place
from trainvitals.signals.nested import tensors_in
from trainvitals.structure.search import find_roots, parameter_ids
from trainvitals.structure.sites import Site, mark_out
from trainvitals.structure.tree import plain_tree

_FREE_SEARCHES = 16
_MAX_STRANGERS = 1 << 16


class Registry:
    def __init__(self, on_death: Callable[[int], None], on_survey: Callable[[], object]) -> None:
        # By id(), which also serves classes that cannot be hashed.
        self.trainees: dict[int, Trainee] = {}
        self.all_sites: dict[int, Site] = {}
        # Those whose calls must be seen.
        self.sites: dict[int, Site] = {}
        self.named: dict[tuple[int, str], Site] = {}
        self._modules: dict[int, weakref.ref[Module]] = {}
        self.stale = False
        self.place = Place()
        self.tensor_parallel = False
        self.device = torch.device("cpu")
        self.keep_unreduced = False
        self._on_death, self._on_survey = on_death, on_survey
        self._serials = self._searches = 0
        self._declared: dict[int, tuple[weakref.ref[Module], Declared]] = {}
        # By their module, with which they must die.
        self._frozen: dict[int, tuple[weakref.ref[Module], list[Holding]]] = {}
        self._strangers: set[int] = set()
        self._roots: list[weakref.ref[Module]] = []
        self._data_parallel: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._switches: weakref.WeakSet[Module] = weakref.WeakSet()

    def add_optimizer(self, optimizer: Optimizer, latest_step: int | None) -> Trainee:
        key = id(optimizer)
        if key not in self.trainees:
            serial = self._serials

            def forget(_: object) -> None:
                self.trainees.pop(key, None)
                self._on_death(serial)

            self.trainees[key] = Trainee(serial, weakref.ref(optimizer, forget), latest_step)
            self._serials += 1
            self.stale = True
        return self.trainees[key]

    def add_wrapper(self, wrapper: DistributedDataParallel) -> None:
        self._data_parallel.add(wrapper)
        self.stale = True

    def declared(self, model: Module) -> Declared:
        """Names `model` as a trained one. The result is for the caller to fill in."""
        key = id(plain_tree(model).module)
        if key not in self._declared or self._declared[key][0]() is None:
            self._declared[key] = (weakref.ref(model), Declared())
        self.stale = True
        return self._declared[key][1]

    def live(self) -> list[tuple[Trainee, Optimizer]]:
        pairs = ((trainee, trainee.optimizer()) for trainee in list(self.trainees.values()))
        return [(trainee, optimizer) for trainee, optimizer in pairs if optimizer is not None]

    def synchronises(self) -> bool:
        """False under no_sync."""
        return all(map(synchronises, self._switches))

    def verify(self) -> None:
        """Surveys again if an optimizer came, or was given other parameters."""
        if self.stale or any(
            trainee.parameter_ids != list(map(id, parameters_of(optimizer)))
            for trainee, optimizer in self.live()
            if not trainee.nested
        ):
            self.refresh()

    def follow(self, losses: object) -> None:
        """Parameters may be offloaded, or have been moved since the survey."""
        for loss in tensors_in(losses) if self.device.type == "cpu" else ():
            if not (loss.is_cpu or private.is_fake(loss)):
                devices.meet(loss.device)
                self.device, self.place = loss.device, structs.replace(self.place, device=str(loss.device))

    def frozen(self) -> list[Holding]:
        """The models' parameters that no optimizer has."""
        return [holding for _, holdings in list(self._frozen.values()) for holding in holdings]

    def meet(self, called: Module) -> None:
        """A module's call is the best hint at the model, but not that of a transform or a frozen encoder."""
        if id(called) in self._strangers:
            return
        held = parameter_ids(called)
        if self._declared or any(
            id(it) in held for _, optimizer in self.live() for it in parameters_of(optimizer)
        ):
            self.refresh(called)
        elif len(self._strangers) < _MAX_STRANGERS:
            self._strangers.update(map(id, called.modules()))
        else:
            self.refresh()

    def refresh(self, called: Module | None = None) -> None:
        self.stale = False
        live = self.live()
        wanted = {id(tensor) for _, optimizer in live for tensor in parameters_of(optimizer)}
        surveys = self._survey_models(wanted, called) if wanted else []
        self.sites.clear()
        self.all_sites.clear()
        self.named.clear()
        self._modules.clear()
        self._roots = [weakref.ref(found.tree.layers[0]) for found, _ in surveys]
        self._frozen.clear()
        self._strangers.clear()
        claimed: set[object] = set()
        for (found, declared), prefix in zip(surveys, _prefixes(surveys), strict=True):
            self._switches.update(found.switches)
            # Two models may share a part.
            found.holdings = [held for held in found.holdings if (id(held.tensor), held.span) not in claimed]
            claimed.update((id(held.tensor), held.span) for held in found.holdings)
            self._keep_frozen(found, wanted)
            for module, site in mark_out(found, prefix, declared.stage):
                self._watch(module, site)
        holdings = [holding for found, _ in surveys for holding in found.holdings]
        holdings += _unnamed(live, {id(holding.tensor) for holding in holdings})
        self._share_out(live, holdings)
        if self.keep_unreduced:
            unreduced = {key: value for found, _ in surveys for key, value in found.unreduced.items()}
            for trainee, _ in live:
                trainee.unreduced = {key: unreduced[key] for key in trainee.holdings if key in unreduced}
        self._locate(surveys, [holding for holding in holdings if id(holding.tensor) in wanted])
        self._on_survey()

    def _survey_models(self, wanted: set[int], called: Module | None) -> list[tuple[Survey, Declared]]:
        surveys = []
        for reference, declared in list(self._declared.values()):
            if (model := reference()) is not None:
                surveys.append((survey(self._outermost(model), declared), declared))
        unclaimed = wanted - {id(holding.tensor) for found, _ in surveys for holding in found.holdings}
        if unclaimed:
            likely = [reference() for reference in self._roots] + [called]
            # A script that makes an optimizer per iteration must not pay for a search of the heap each time.
            self._searches += 1
            thorough = self._searches <= _FREE_SEARCHES or self._searches.bit_count() == 1
            for root in find_roots(unclaimed, [item for item in likely if item is not None], thorough):
                declared = Declared()
                surveys.append((survey(self._outermost(root), declared), declared))
        return surveys

    def _outermost(self, model: Module) -> Module:
        wrappers = (wrapper for wrapper in self._data_parallel if wrapper is not model)
        return next((item for item in wrappers if any(model is it for it in plain_tree(item).layers)), model)

    def _keep_frozen(self, found: Survey, wanted: set[int]) -> None:
        owners = {node.name: node.module for node in found.tree.walk()}
        for holding in found.holdings:
            if id(holding.tensor) not in wanted:
                owner = owners.get(holding.name.rpartition(".")[0], found.tree.module)
                forget = partial(self._frozen.pop, id(owner))
                self._frozen.setdefault(id(owner), (weakref.ref(owner, forget), []))[1].append(holding)

    def _watch(self, module: Module, site: Site) -> None:
        key = id(module)
        self.all_sites[key] = self.named[site.stage, site.name] = site

        def forget(_: object) -> None:
            self.sites.pop(key, None)
            self.all_sites.pop(key, None)

        self._modules[key] = weakref.ref(module, forget)

    def _share_out(self, live: list[tuple[Trainee, Optimizer]], holdings: list[Holding]) -> None:
        positions: dict[int, list[int]] = {}
        for position, holding in enumerate(holdings):
            positions.setdefault(id(holding.tensor), []).append(position)
        owners = Counter(id(tensor) for _, optimizer in live for tensor in parameters_of(optimizer))
        for trainee, optimizer in live:
            groups = [
                [position for tensor in group["params"] for position in positions.get(id(tensor), ())]
                for group in optimizer.param_groups
            ]
            trainee.parameter_ids = list(map(id, parameters_of(optimizer)))
            trainee.holdings = [holdings[position] for position in sorted(set().union(*groups))]
            trainee.group_elements = [sum(holdings[at].elements for at in group) for group in groups]
            trainee.reduced = all(holding.reduced for holding in trainee.holdings)
            trainee.shares_parameters = any(owners[key] > 1 for key in trainee.parameter_ids)
            trainee.entries, trainee.usual_entries = {}, {}

    def _locate(self, surveys: list[tuple[Survey, Declared]], trained: list[Holding]) -> None:
        rank, world_size = rank_and_world_size()
        peers = {rank}.union(*(found.tensor_parallel for found, _ in surveys))
        stage_count = max((declared.stage_count for _, declared in surveys), default=1)
        in_use = dict.fromkeys(item.tensor.device for item in trained if not private.is_fake(item.tensor))
        for device in in_use:
            devices.meet(device)
        self.device = next(iter(in_use), self.device)
        self.tensor_parallel = len(peers) > 1
        stages = tuple(sorted({declared.stage for _, declared in surveys})) or Place().stages
        self.place = Place(
            data_index=min(peers),
            data_ranks=min(max(world_size * len(stages) // (len(peers) * stage_count), 1), world_size),
            stages=stages,
            stage_count=stage_count,
            uniform=all(holding.reduced for holding in trained),
            device=str(self.device),
        )


def _prefixes(surveys: list[tuple[Survey, Declared]]) -> list[str]:
    """Class names, where one stage has several models."""
    per_stage = Counter(declared.stage for _, declared in surveys)
    uses: Counter[str] = Counter()
    prefixes = []
    for found, declared in surveys:
        # fully_shard gives a module a subclass of its own.
        name = type(found.tree.module).__name__.removeprefix("FSDP")
        uses[name] += 1
        prefixes.append(
            "" if per_stage[declared.stage] == 1 else f"{name}{uses[name] if uses[name] > 1 else ''}/"
        )
    return prefixes


def _unnamed(live: list[tuple[Trainee, Optimizer]], named: set[int]) -> list[Holding]:
    """Tensors that belong to no module."""
    tensors = {id(item): item for _, optimizer in live for item in parameters_of(optimizer)}
    holdings: list[Holding] = []
    for tensor in (item for key, item in tensors.items() if key not in named):
        share = dtensor.share_of(tensor)
        holding = Holding(
            f"unnamed.{len(holdings)}", tensor, tensor.numel(), "unnamed", shape=tuple(tensor.shape)
        )
        holding.shard, holding.shards = share.shard, share.shards
        holding.reduced = rank_and_world_size()[1] == 1
        holdings.append(holding)
    if holdings and not named:
        notices.note(
            "no module owns the optimizer's parameters, so they are unnamed and have no activations."
        )
    return holdings
