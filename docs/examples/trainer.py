"""Fine-tune a model from huggingface.co through Trainer, with torch alone or with clopt."""

import argparse
import resource
import tempfile

import corpus
import torch
import transformers

import clopt.torch

LENGTH, RATE = 256, 5e-5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("library", choices=["torch", "clopt"])
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
arguments = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
tokens = tokenizer(corpus.read()[:200_000].decode(errors="ignore"), verbose=False).input_ids
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, LENGTH, LENGTH)]
model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

if arguments.library == "clopt":
    clopt.torch.fuse_loss(model)
    optimizer, trainers_clip = (clopt.torch.AdamW, {"lr": RATE, "max_grad_norm": 1.0}), 0.0
else:
    optimizer, trainers_clip = (torch.optim.AdamW, {"lr": RATE, "fused": True}), 1.0

with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder,
        max_steps=arguments.steps,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=2,
        max_grad_norm=trainers_clip,
        logging_steps=5,
        save_strategy="no",
    )
    trainer = transformers.Trainer(
        model,
        settings,
        train_dataset=rows[8:],
        eval_dataset=rows[:8],
        optimizer_cls_and_kwargs=optimizer,
    )
    seconds = trainer.train().metrics["train_runtime"]
    held_out = trainer.evaluate()["eval_loss"]

print("losses", *(f"{log['loss']:.5f}" for log in trainer.state.log_history if "loss" in log))
print(
    f"held-out loss {held_out:.5f}; {seconds / arguments.steps:.1f} s a step;",
    f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB",
)
