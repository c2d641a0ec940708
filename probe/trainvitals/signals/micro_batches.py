"""The setting `micro_batches`: each forward's records once more, under its own number."""

from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.measurement import Measurement
from trainvitals.transport.manifest import Manifest


@guarded("micro_batches")
def add_rows(draft: Draft, manifest: Manifest) -> None:
    numbers = draft.micro_batch_numbers()
    draft.measurements += [
        Measurement(
            [manifest.id_of(manifest.entries[entry]._replace(micro_batch=number)) for entry in item.entries],
            item.result,
        )
        for item in draft.measurements
        if item.entries and (number := numbers.get(item.forward)) is not None
    ]
