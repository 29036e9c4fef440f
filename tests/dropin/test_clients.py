"""Libraries that read or depend on the allocator, unchanged."""

import pytest
import torch

from support.children import as_under_torch, in_fork
from support.memory import MIB, block

pytestmark = [pytest.mark.device(allocator="torch"), pytest.mark.slow]


@pytest.mark.device(compute=True)
def test_a_transformers_trainer_gets_the_cpus_losses(tmp_path):
    pytest.importorskip("transformers")
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    def losses(use_cpu=False):
        torch.manual_seed(0)
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, **no_dropout)
        data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (8, 12))]
        settings = TrainingArguments(
            tmp_path,
            use_cpu=use_cpu,
            max_steps=4,
            per_device_train_batch_size=4,
            learning_rate=0.01,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            skip_memory_metrics=use_cpu,
        )
        trainer = Trainer(GPT2LMHeadModel(config), settings, train_dataset=data)
        metrics = trainer.train().metrics
        assert use_cpu or metrics["train_mem_gpu_alloc_delta"] > 0
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    on_cpu = in_fork(losses, True)
    assert as_under_torch(losses) == pytest.approx(on_cpu, rel=1e-3)
    assert len(on_cpu) == 4 and on_cpu[-1] < on_cpu[0]


def test_lightnings_device_stats_monitor(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(256, 256)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def program():
        logged = {}
        logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
        logger.log_metrics = lambda metrics, step=None: logged.update(metrics)
        monitor = lightning.pytorch.callbacks.DeviceStatsMonitor()
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cuda",
            devices=1,
            max_steps=2,
            log_every_n_steps=1,
            logger=logger,
            callbacks=monitor,
            **quiet,
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.zeros(8, 256), batch_size=4))
        return sorted(logged), logged["DeviceStatsMonitor.on_train_batch_end/requested_bytes.all.current"]

    assert as_under_torch(program)[1] >= 2 * 256 * 256 * 4


@pytest.mark.device(memory="1GiB")
def test_accelerate_finds_the_same_batch_size():
    pytest.importorskip("accelerate")
    from accelerate.utils import find_executable_batch_size

    @find_executable_batch_size(starting_batch_size=64)
    def program(batch_size):
        return len([block(10 * MIB * batch_size) for _ in range(4)]) and batch_size

    assert 16 <= as_under_torch(program) <= 25
