"""Fine-tune a model from huggingface.co through a stock Trainer, or through a configured one."""

import argparse
import resource
import tempfile
import time

import corpus
import torch
import transformers

import clopt.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("trainer", choices=["stock", "clopt"])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--length", type=int, default=256)
parser.add_argument("--liger", action="store_true", help="set use_liger_kernel")
arguments = parser.parse_args()
batch, length, on_card = arguments.batch, arguments.length, torch.cuda.is_available()


def peak_mib():
    if on_card:
        return torch.cuda.max_memory_allocated() // 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**10


class Clock(transformers.TrainerCallback):
    """Notes the time of each logged loss. To log one, Trainer waits for the card."""

    def __init__(self):
        self.readings = []

    def on_log(self, args, state, control, logs, **others):
        if "loss" in logs:
            self.readings.append((state.global_step, time.perf_counter()))


tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
tokens = tokenizer(corpus.read().decode(errors="ignore"), verbose=False).input_ids
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, length, length)]
model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder,
        learning_rate=1e-4,
        weight_decay=0.01,
        warmup_steps=2,
        max_steps=arguments.steps,
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=batch,
        bf16=on_card,
        use_liger_kernel=arguments.liger,
        dataloader_drop_last=True,
        logging_steps=5,
        save_strategy="no",
    )
    trainer = transformers.Trainer(
        model, settings, train_dataset=rows[2 * batch :], eval_dataset=rows[: 2 * batch]
    )
    if arguments.trainer == "clopt":
        clopt.torch.configure_trainer(trainer)
    trainer.add_callback(clock := Clock())
    trainer.train()
    peak = peak_mib()
    held_out = trainer.evaluate()["eval_loss"]

for key in "loss", "grad_norm":
    print(key, *(f"{log[key]:.4f}" for log in trainer.state.log_history if key in log))
print(f"held-out loss {held_out:.4f}")
if len(clock.readings) > 1:
    (first, start), *_, (last, end) = clock.readings
    print(f"{(last - first) * batch * length / (end - start):.0f} tokens a second")
print(f"peak memory {peak} MiB in training, and {peak_mib()} MiB after evaluation")
