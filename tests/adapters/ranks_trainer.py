"""A configured Trainer against a stock one, on each rank. `test_configure_trainer.py` runs this."""

import os
import sys

import accelerate
import peft
import pytest
import torch
from torch.distributed.tensor import DTensor
from training_runs import assert_same, logits_seen, model_of, outcome, trainer_of

from clopt.torch import AdamW, Muon, configure_trainer
from clopt.torch._backends import products

how, root = sys.argv[1:]
settings = {"use_cpu": True, "ddp_backend": "gloo", "per_device_train_batch_size": 2}
settings |= {"save_strategy": "steps", "save_steps": 3}

if how == "fsdp2":
    # DDP and FSDP2 sum in different orders, and Muon's products in bfloat16 would magnify that.
    products._has_bfloat16 = lambda _: False
    with_ddp = trainer_of(f"{root}/whole", **settings, max_grad_norm=0)
    with pytest.raises(ValueError, match="before they are averaged"):
        configure_trainer(with_ddp, gradient_release=True)
    unsharded = outcome(configure_trainer(with_ddp, Muon))
    accelerate.state.AcceleratorState._reset_state()
    settings |= {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}
    start = accelerate.state.AcceleratorState.__init__

    def start_with_fsdp(state, *arguments, fsdp_plugin=None, **keywords):
        """accelerate chooses FSDP only for cards, though it works on CPUs too."""
        start(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin

    accelerate.state.AcceleratorState.__init__ = start_with_fsdp


class Checked(AdamW):
    def __init__(self, params, **options):
        """An optimizer for whole weights would take a whole model's state on every rank."""
        super().__init__(params, **options)
        weights = [p for group in self.param_groups for p in group["params"] if not p.is_meta]
        assert all(isinstance(p, DTensor) == (how == "fsdp2") for p in weights)


def with_an_adapter():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "lm_head"])
    return peft.get_peft_model(model_of(), config)


def tied():
    return model_of(tie_word_embeddings=True)


for make in model_of, tied, with_an_adapter:
    folder = f"{root}/{make.__name__}"
    wanted = outcome(stock := trainer_of(f"{root}/stock", make(), **settings))
    held_out = stock.evaluate()["eval_loss"]
    trainer = configure_trainer(trainer_of(folder, make(), **settings), Checked)
    seen = logits_seen(trainer.model)
    assert_same(got := outcome(trainer), wanted)
    assert_same(trainer.evaluate()["eval_loss"], held_out)
    assert set(seen) == {False}
    is_sharded = isinstance(trainer.model_wrapped, torch.distributed.fsdp.FSDPModule)
    assert is_sharded == (how == "fsdp2") and trainer.args.world_size == 2

    again = configure_trainer(trainer_of(folder, make(), **settings))
    assert_same(outcome(again, resume_from_checkpoint=f"{folder}/checkpoint-3"), got, 0)
    sys.stdout.write("agrees\n")
if how == "fsdp2":
    lean = {"state_dtype": "int8", "gradient_release": True}
    folder, settings = f"{root}/muon", settings | {"max_grad_norm": 0}
    assert_same(outcome(configure_trainer(trainer_of(folder, **settings), Muon)), unsharded)
    got = outcome(configure_trainer(trainer_of(folder, **settings), Muon, **lean))
    again = configure_trainer(trainer_of(folder, **settings), Muon, **lean)
    assert_same(outcome(again, resume_from_checkpoint=f"{folder}/checkpoint-3"), got, 0)
torch.distributed.barrier()
os._exit(0)  # gloo's threads may abort the process if they free a tensor while Python shuts down.
