"""fuse_loss on tiny random models, against the same models unfused and in float64."""

import copy
import inspect
import io
import sys
from functools import partial
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from support import python
from test_trainers import CUDA
from torch.utils._python_dispatch import TorchDispatchMode

from clopt.torch import fuse_loss
from clopt.torch._loss import chunks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DEVICE = "cuda" if CUDA else "cpu"
TOKENS = torch.randint(37, (3, 9), generator=torch.Generator().manual_seed(0)).to(DEVICE)
LABELS = TOKENS.masked_fill(TOKENS % 4 == 0, -100)
FAMILIES = {
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma2": {"final_logit_softcapping": 0.7},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.25},
    "phi": {},  # Its output layer has a bias.
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def tiny(family="llama"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    tokens = {"vocab_size": 37, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes, **tokens, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).train()


def assert_trains_alike(fused, own, inputs=TOKENS, **keywords):
    def output_of(model):
        torch.manual_seed(0)  # for dropout
        return model(inputs, labels=LABELS, **keywords)

    got, wanted = output_of(fused), output_of(own)
    assert got.logits is None
    torch.testing.assert_close(got.loss, wanted.loss)
    grads = [
        torch.autograd.grad(output.loss, [p for p in model.parameters() if p.requires_grad])
        for output, model in [(got, fused), (wanted, own)]
    ]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients(family):
    # Experts' products have no float64.
    own = tiny(family) if family == "mixtral" else tiny(family).double()
    assert_trains_alike(fuse_loss(tiny(family)), own)


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": LABELS.flip(1)},
        {"ignore_index": -100, "output_hidden_states": True},
    ],
    ids=str,
)
def test_keywords_of_the_loss(keywords):
    assert_trains_alike(fuse_loss(tiny()), tiny(), **keywords)


def test_all_else_is_untouched(tmp_path):
    model, own = tiny("gpt2"), tiny("gpt2")
    state = torch.get_rng_state()
    assert fuse_loss(fuse_loss(model)) is model
    assert torch.get_rng_state().equal(state) and all(each.training for each in model.modules())
    assert inspect.signature(model.forward) == inspect.signature(own.forward)
    loss, logits, *_ = model(TOKENS, labels=LABELS, return_dict=False)
    assert loss.requires_grad and logits is model(TOKENS, labels=LABELS)[1] is None
    assert model(TOKENS).logits.equal(own(TOKENS).logits)
    got, wanted = (each.eval()(TOKENS, labels=LABELS) for each in (model, own))
    assert got.loss == wanted.loss and got.logits.equal(wanted.logits)
    assert model.train()(TOKENS, labels=LABELS, skip_logits=False).logits.equal(wanted.logits)
    skipped = model.eval()(TOKENS, labels=LABELS, skip_logits=True)
    assert skipped.logits is None and skipped.loss.isclose(wanted.loss)
    assert model.generate(TOKENS, max_length=12).equal(own.generate(TOKENS, max_length=12))

    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    torch.save(model, file := io.BytesIO())
    assert b"clopt" not in file.getvalue()
    for each in (model, loaded, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        torch.testing.assert_close(each.state_dict(), own.state_dict(), rtol=0, atol=0)
        assert each(TOKENS, labels=LABELS).loss == wanted.loss


def test_fusing_does_not_run_the_body():
    """In evaluation, this one halves some of its weights."""
    config = transformers.RwkvConfig(vocab_size=37, hidden_size=8, num_hidden_layers=8)
    model = transformers.RwkvForCausalLM(config)
    torch.nn.init.ones_(model.rwkv.blocks[7].attention.output.weight)
    own = copy.deepcopy(model)
    torch.testing.assert_close(fuse_loss(model).state_dict(), own.state_dict(), rtol=0, atol=0)


def test_an_output_layer_outside_autocast():
    def wide(model):
        plain = torch.autocast(DEVICE, enabled=False)
        model.lm_head.register_forward_pre_hook(lambda *_: plain.__enter__() and None)
        model.lm_head.register_forward_hook(lambda *_: plain.__exit__(None, None, None) or None)
        return model

    with torch.autocast(DEVICE, torch.bfloat16):
        got, wanted = (m(TOKENS, labels=LABELS) for m in (fuse_loss(wide(tiny())), wide(tiny())))
    torch.testing.assert_close(got.loss, wanted.loss)


@pytest.mark.parametrize("first", [False, True])
def test_accelerate_unwraps_it(first):
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    prepare = accelerator.prepare
    model = prepare(fuse_loss(tiny())) if first else fuse_loss(prepare(tiny()))
    assert model(TOKENS, labels=LABELS).logits is None
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    torch.testing.assert_close(*(m(TOKENS, labels=LABELS).loss for m in (model, tiny())))


def test_a_copy_has_its_own_weights():
    twin = copy.deepcopy(model := fuse_loss(tiny()))
    model.lm_head.weight.data.zero_()
    assert_trains_alike(twin, tiny())


def test_labels_by_position():
    model = fuse_loss(tiny())
    gap = [None] * (list(inspect.signature(model.forward).parameters).index("labels") - 1)
    assert model(TOKENS, *gap, LABELS).logits is None


def test_accelerate_wraps_it_before_or_after():
    mapped = partial(accelerate.dispatch_model, device_map={"": DEVICE}, force_hooks=True)
    assert_trains_alike(fuse_loss(mapped(tiny())), tiny())
    assert_trains_alike(fuse_loss(mapped(fuse_loss(tiny()))), tiny())


def test_a_model_that_is_filled_in_later():
    model = tiny("gpt2")
    empty = fuse_loss(copy.deepcopy(model).to("meta"))
    empty.load_state_dict(tiny("gpt2").state_dict(), assign=True)
    empty.tie_weights()
    assert_trains_alike(empty, model)


def test_torch_compile():
    torch.compiler.reset()
    whole = torch.__version__ >= "2.13"  # Earlier ones break the graph around the output layer.
    model = torch.compile(fuse_loss(tiny("gemma2")), fullgraph=whole, backend="aot_eager")
    own = tiny("gemma2")
    for stance in ("default", "default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_trains_alike(model.train(), own, use_cache=False)
            logits = model.eval()(TOKENS, labels=LABELS, use_cache=False).logits
        torch.testing.assert_close(logits, own(TOKENS).logits)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_peft(first, saved):
    peft = pytest.importorskip("peft")

    def lora(model, targets=("q_proj",)):
        torch.manual_seed(0)
        options = {"target_modules": targets, "modules_to_save": saved, "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))

    def fused(*targets):
        return lora(fuse_loss(tiny()), *targets) if first else fuse_loss(lora(tiny(), *targets))

    assert_trains_alike(fused(), lora(tiny()))
    if not saved:
        assert_trains_alike(fused(["lm_head"]), lora(tiny(), ["lm_head"]))


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: logits + 1e-9,
        lambda logits: logits.clamp(max=1e4),
        lambda logits: logits[..., 1:],
        lambda logits: logits[:, :, :-1],
        lambda logits: logits.view(3, 37, 9),
        lambda logits: logits.flatten(1),
        lambda logits: logits + torch.ones(9, 37, device=DEVICE),
        lambda logits: logits.tanh() + torch.ones(37, device=DEVICE),
        lambda logits: torch.ones(37, device=DEVICE) * logits,
        lambda logits: logits / torch.ones(37, device=DEVICE),
        lambda logits: logits.tanh().tanh(),
        lambda logits: torch.log_softmax(logits, -1),
    ],
)
def test_other_changes_to_the_logits_are_refused_whenever_they_come(change):
    for model in (tiny(), fuse_loss(tiny())):
        hook = model.lm_head.register_forward_hook(lambda _, __, logits: change(logits))
        with hook, pytest.raises(ValueError, match="more with its logits"):
            model(TOKENS, labels=LABELS) if "forward" in vars(model) else fuse_loss(model)
        assert model(TOKENS).logits.equal(tiny()(TOKENS).logits)


def test_other_losses_are_refused():
    def with_loss(function, **options):
        (model := tiny()).loss_function = lambda logits, labels, **_: function(
            logits.view(-1, 37), labels.view(-1), **options
        )
        return model

    with pytest.raises(ValueError, match="nll_loss"):
        fuse_loss(model := with_loss(torch.nn.functional.nll_loss))
    assert "forward" not in vars(model)
    with pytest.raises(ValueError, match="class weights"):
        fuse_loss(with_loss(torch.nn.functional.cross_entropy, weight=torch.ones(37)))
    with pytest.raises(ValueError, match="takes no cross-entropy"):
        fuse_loss(with_loss(lambda _, labels: labels.float().mean()))
    (model := fuse_loss(tiny())).lm_head.register_full_backward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="backward hook"):
        model(TOKENS, labels=LABELS)
    with pytest.raises(TypeError, match="model is a Linear"):
        fuse_loss(torch.nn.Linear(2, 2))


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("layer", [torch.nn.Linear, Doubling])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_loss_function_of_the_users_own(layer, reduction):
    def loss_function(logits, labels, **_):
        logits = 3 * (((logits * 0.5 + model.shift)[:, 1:] + model.shift) / 4).tanh()
        kept = labels[:, 1:] != 5
        options = {"reduction": reduction, "label_smoothing": 0.1}
        losses = torch.nn.functional.cross_entropy(logits[kept], labels[:, 1:][kept], **options)
        return losses.log().mean()

    models = []
    for model in tiny(), tiny():
        torch.manual_seed(1)
        model.lm_head, model.loss_function = layer(16, 37).to(DEVICE), loss_function
        model.shift = torch.randn(37).to(DEVICE)
        models.append(model)
    assert_trains_alike(fuse_loss(models[0]), models[1])


def seq2seq_or_masked(family):
    torch.manual_seed(0)
    sizes = {"vocab_size": 37, "pad_token_id": 0, "decoder_start_token_id": 1}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2}
    if family in ("bert", "modernbert"):
        sizes |= {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        sizes |= {"num_hidden_layers": 2, "cls_token_id": 1, "sep_token_id": 2}
        kind = transformers.AutoModelForMaskedLM
    elif family == "t5":
        sizes |= {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        kind = transformers.AutoModelForSeq2SeqLM
    else:
        for part in "encoder", "decoder":
            sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 16}
        sizes |= {"d_model": 16, "num_mel_bins": 4, "max_source_positions": 5}
        is_speech = family == "whisper"
        kind = getattr(transformers, f"AutoModelFor{'SpeechSeq2Seq' if is_speech else 'Seq2SeqLM'}")
    model = kind.from_config(transformers.AutoConfig.for_model(family, **sizes))
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith("bias"):
            torch.nn.init.normal_(tensor)
    return model.to(DEVICE).train()


@pytest.mark.parametrize("family", ["t5", "bart", "whisper", "bert", "modernbert"])
def test_sequence_to_sequence_and_masked_models(family):
    inputs = torch.randn(3, 4, 10).to(DEVICE) if family == "whisper" else TOKENS
    assert_trains_alike(fuse_loss(seq2seq_or_masked(family)), seq2seq_or_masked(family), inputs)


def with_added_tokens(model):
    peft = pytest.importorskip("peft")
    options = {"target_modules": ["q_proj"], "trainable_token_indices": [3, 36]}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def with_dora(model):
    peft = pytest.importorskip("peft")
    options = {"target_modules": ["lm_head"], "use_dora": True, "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def with_a_tied_copy(model):
    peft = pytest.importorskip("peft", "0.18")
    options = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}
    config = peft.LoraConfig(task_type="CAUSAL_LM", ensure_weight_tying=True, **options)
    return peft.get_peft_model(model, config)


def test_a_copy_of_the_output_layer_that_peft_has_tied():
    fused, own = (with_a_tied_copy(tiny("qwen2")) for _ in range(2))
    assert_trains_alike(fuse_loss(fused), own)


def quantized(model):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model.lm_head = bitsandbytes.nn.Linear4bit(16, 37, quant_type="nf4").to(DEVICE)
    return model


def of_two_layers(model):
    layers = torch.nn.Linear(16, 8), torch.nn.Tanh(), torch.nn.Linear(8, 37)
    model.lm_head = torch.nn.Sequential(*layers).to(DEVICE)
    return model


@pytest.mark.parametrize("change", [with_added_tokens, with_dora, quantized, of_two_layers])
def test_an_output_layer_of_any_kind_is_called_in_chunks(monkeypatch, change):
    for name in "HOST", "CARD":
        monkeypatch.setattr(chunks, name, getattr(chunks, name)._replace(least=0))
    fused, own = (change(tiny("qwen2")) for _ in range(2))
    assert_trains_alike(fuse_loss(fused), own)
    with LargestLogits() as seen:
        fused(TOKENS, labels=LABELS).loss.backward()
    assert 0 < seen.rows <= 3


class LargestLogits(TorchDispatchMode):
    """The most rows in any product whose last axis is the classes."""

    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket.__name__ in ("add", "addmm", "mm") and result.shape[-1:] == (
            37,
        ):
            is_a_weight = result.shape[0] in (8, 16)  # the transpose of a weight's gradient
            self.rows = max(self.rows, 0 if is_a_weight else result.numel() // 37)
        return result


@pytest.mark.parametrize("labels", [LABELS, torch.full_like(LABELS, -100)], ids=["some", "none"])
def test_another_layer_under_autocast(labels):
    fused, own = fuse_loss(of_two_layers(tiny())), of_two_layers(tiny())
    for model in fused, own:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(TOKENS, labels=labels, num_items_in_batch=20).loss
        loss.backward()
    got, wanted = ([p.grad for p in model.parameters()] for model in (fused, own))
    torch.testing.assert_close(got, wanted, rtol=0.02, atol=2e-3)


class Centring(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(-2, keepdim=True))


class NeedsSequences(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x[:, :, :])


class Counting(torch.nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return super().forward(x) + self.calls.add_(1e-9)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(Centring, "other logits"), (NeedsSequences, "cannot take a chunk"), (Counting, "buffers")],
)
def test_a_layer_that_chunks_would_change_is_refused(layer, reason):
    (model := tiny()).lm_head = layer(16, 37).to(DEVICE)
    with pytest.raises(ValueError, match=reason):
        fuse_loss(model)(TOKENS, labels=LABELS)


def test_each_replica_of_data_parallel_runs_itself(monkeypatch):
    def copies(tensors, devices, detach=False):
        return [[tensor * (k + 1) for tensor in tensors] for k in range(len(devices))]

    module = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", copies)
    monkeypatch.setattr(module, "_get_device_index", lambda index, _: index)
    fused, own = (torch.nn.parallel.replicate(m, [0, 1]) for m in (fuse_loss(tiny()), tiny()))
    got, wanted = ([m(TOKENS, labels=LABELS) for m in replicas] for replicas in (fused, own))
    assert got[1].logits is None and not wanted[0].loss.isclose(wanted[1].loss)
    torch.testing.assert_close([each.loss for each in got], [each.loss for each in wanted])


@pytest.mark.slow
def test_beside_ligers_layers():
    pytest.importorskip("liger_kernel")
    # Its patches change transformers for the whole process. Triton can interpret its kernels.
    interpret = {} if CUDA else {"TRITON_INTERPRET": 1}
    python(Path(__file__).with_name("beside_liger.py"), **interpret)


@pytest.mark.parametrize("count", [0, torch.tensor(0)])
def test_a_batch_with_no_labels_has_gradients_of_zero(count):
    model, labels = fuse_loss(tiny("phi")), torch.full_like(LABELS, -100)
    model(TOKENS, labels=labels, num_items_in_batch=count).loss.backward()
    assert not any(param.grad.any() for param in model.parameters())
