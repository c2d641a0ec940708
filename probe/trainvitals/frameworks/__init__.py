"""What each training framework does its own way, a file each. None is imported by the probe."""

from trainvitals.frameworks import pipelining, transformers


def install() -> None:
    for framework in (pipelining, transformers):
        framework.install()
