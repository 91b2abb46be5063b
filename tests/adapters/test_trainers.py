"""An optimizer that the user hands to Hugging Face's Trainer or to Lightning, on tiny models."""

import pytest
import torch
import transformers
from support import FORMATS, THREE_BYTES

import clopt.torch

CUDA = torch.cuda.is_available()
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def gpt2(dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, attn_implementation="eager"
    )
    return transformers.GPT2LMHeadModel(config).to(dtype)


def trained(model, folder, kind, options=None, resume=None, **settings):
    rows = torch.randint(32, (64, 8), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        per_device_train_batch_size=4,
        lr_scheduler_type="cosine",
        warmup_steps=2,
        weight_decay=0.1,
        use_cpu=not CUDA,
        report_to=[],
        disable_tqdm=True,
        **{"max_grad_norm": 0.3, "gradient_accumulation_steps": 2} | settings,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        # Where a gradient is only rounding noise, a smaller eps would make a whole step of it.
        optimizer_cls_and_kwargs=(kind, {"lr": 0.01, "eps": 1e-4} | (options or {})),
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return [p for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize("who_clips", ["trainer", "step"])
def test_trainer_follows_torch(tmp_path, who_clips):
    own = {"options": {"max_grad_norm": 0.3}, "max_grad_norm": 0} if who_clips == "step" else {}
    got = trained(gpt2(), tmp_path / "ours", clopt.torch.AdamW, **own)
    wanted = trained(gpt2(), tmp_path / "theirs", torch.optim.AdamW)
    torch.testing.assert_close(got, wanted)


def test_trainer_resumes_seven_bytes_to_the_bit(tmp_path):
    def run(resume):
        options = FORMATS["bfloat16-24"][1]
        return trained(gpt2(torch.bfloat16), tmp_path, clopt.torch.AdamW, options, resume)

    whole = run(None)
    torch.testing.assert_close(run(tmp_path / "checkpoint-3"), whole, rtol=0, atol=0)
    assert not whole[0].cpu().equal(gpt2(torch.bfloat16).transformer.wte.weight)


def test_trainer_with_gradient_release(tmp_path, monkeypatch):
    def run(model, release=True, **settings):
        settings = {"max_grad_norm": 0, "gradient_accumulation_steps": 1} | settings
        options = THREE_BYTES | {"gradient_release": release}
        return trained(
            clopt.torch.fuse_loss(model), tmp_path, clopt.torch.AdamW, options, **settings
        )

    def clip(_, *arguments):
        """Some versions measure the norm by clipping to infinity."""
        norms.append(float(norm := torch.nn.utils.clip_grad_norm_(*arguments)))
        return norm

    norms = []
    monkeypatch.setattr("accelerate.Accelerator.clip_grad_norm_", clip)
    got, wanted = run(gpt2(torch.bfloat16)), run(gpt2(torch.bfloat16), False)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    assert len(norms) == 12 and norms[:6] == pytest.approx(norms[6:], rel=0.01)
    with pytest.raises(clopt.Error, match="for Trainer, pass max_grad_norm=0"):
        run(gpt2(torch.bfloat16), max_grad_norm=0.01)
    with pytest.raises(clopt.Error, match="configure_trainer does that"):
        run(gpt2(torch.bfloat16), gradient_accumulation_steps=2)


def test_lora(tmp_path):
    peft = pytest.importorskip("peft")

    def run(kind):
        model = peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, target_modules=["c_attn"]))
        return trained(model, tmp_path / kind.__module__, kind)

    torch.testing.assert_close(got := run(clopt.torch.AdamW), run(torch.optim.AdamW))
    assert got[1].any()  # It starts at 0.


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [
        ("64-true", 1e-9),
        ("32-true", 1e-5),
        ("bf16-mixed", 2e-3),
        ("16-mixed", 2e-3),
        # Here torch keeps no more than 16 bits of weights and moments.
        ("bf16-true", 3e-2),
        ("16-true", 3e-2),
    ],
)
def test_lightning_follows_torch_and_resumes(tmp_path, precision, tolerance):
    lightning = pytest.importorskip("pytorch_lightning")

    def run(kind, epochs, resume=None):
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                # Lightning loads a checkpoint before it converts the model.
                self.layer = torch.nn.Linear(
                    4, 3, dtype=torch.float64 if precision == "64-true" else None
                )

            def training_step(self, batch, _):
                return (self.layer(batch) - 3).square().mean()

            def configure_optimizers(self):
                optimizer = kind(self.parameters(), 0.05, eps=1e-3)
                return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

        torch.manual_seed(0)
        model, data = Model(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4)
        trainer = lightning.Trainer(
            max_epochs=epochs,
            devices=1,
            precision=precision,
            gradient_clip_val=1,
            accumulate_grad_batches=2,
            barebones=True,
            default_root_dir=tmp_path,
        )
        trainer.fit(model, data, ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return list(model.parameters())

    got = run(clopt.torch.AdamW, 3)
    torch.testing.assert_close(got, run(torch.optim.AdamW, 3), rtol=0, atol=tolerance)
    assert (got[1] - run(clopt.torch.AdamW, 1)[1]).min() > 3 * tolerance
    resumed = run(clopt.torch.AdamW, 3, tmp_path / "1.ckpt")
    torch.testing.assert_close(resumed, got, rtol=0, atol=0)
