"""The tiny GPT inside a LightningModule, which calls it without being called itself."""

import torch
import torch.distributed as dist

from tests.jobs.model import GPT, adamw, batch, cross_entropy, seed_everything, state_of

STEPS = 4


def _module(lightning, accumulation, manual):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = GPT()
            self.automatic_optimization = not manual

        def configure_optimizers(self):
            parameters = list(self.parameters())
            return [adamw(parameters[:5]), adamw(parameters[5:])] if manual else adamw(parameters)

        def train_dataloader(self):
            first, count = self.global_rank * accumulation, self.trainer.world_size * accumulation
            # One epoch per step, so that a checkpoint falls between epochs.
            parts = [batch(self.current_epoch + 1, first + part, count) for part in range(accumulation)]
            return torch.utils.data.DataLoader(parts, batch_size=None)

        def val_dataloader(self):
            return torch.utils.data.DataLoader([batch(100)], batch_size=None)

        def training_step(self, pair):
            loss = cross_entropy(self.net(pair[0]), pair[1])
            if manual:
                self.zero_grad()
                self.manual_backward(loss)
                torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)
                for optimizer in self.optimizers():
                    optimizer.step()
            return loss

        def validation_step(self, pair):
            self.log("val_loss", cross_entropy(self.net(pair[0]), pair[1]))

    return Module()


def fit(accumulation=1, manual=False, steps=STEPS, save=None, resume=None):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    ranks = dist.get_world_size() if dist.is_initialized() else 1
    module = _module(lightning, accumulation, manual)
    seed_everything()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        plugins=[LightningEnvironment()],
        max_epochs=steps,
        accumulate_grad_batches=accumulation,
        gradient_clip_val=None if manual else 1.0,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return {"state": state_of(module.parameters()), "global_step": trainer.global_step}
