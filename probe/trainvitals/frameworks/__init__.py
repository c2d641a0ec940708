"""What each training framework does its own way, a file each. None is imported by the probe."""

from trainvitals.frameworks import deepspeed, lightning, megatron, pipelining, torchtitan, transformers


def install() -> None:
    for framework in (deepspeed, lightning, megatron, pipelining, torchtitan, transformers):
        framework.install()
