"""Lightning's loop is shortened through a callback."""

import pytest

pytestmark = pytest.mark.stacks


def test_the_last_epoch_and_validation_are_reached(dry):
    result = dry("""
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.outputs = nn.Linear(8, 1024), []
            def training_step(self, batch):
                output = self.layer(batch)
                self.outputs.append(output.detach())
                print("epoch", self.current_epoch)
                return output.sum()
            def on_train_epoch_end(self): self.outputs.clear()
            def validation_step(self, batch): self.layer(batch)
            def configure_optimizers(self): return torch.optim.Adam(self.parameters())
        trainer = lightning.Trainer(
            max_epochs=20, check_val_every_n_epoch=7, num_sanity_val_steps=0, enable_progress_bar=False, logger=False
        )
        trainer.fit(Model(), DataLoader(torch.zeros(4000, 8), 4), DataLoader(torch.zeros(10**5, 8), 10**4))
    """)
    assert result.printed[-1] == "epoch 19"
    assert result.footprint.peak_at.phase == "evaluation"
    # What is cleared after each epoch grows for one epoch only.
    assert (result.footprint.growth.bytes_per_step, result.footprint.growth.steps) == (4 * 1024 * 4, 1000)
