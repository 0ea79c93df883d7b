"""`packattn.balance` gives each step the update that it would have had, and each rank the same work."""

import random
import tempfile

import pytest
import torch
import torch.distributed as dist
import transformers
from shrink import VOCABULARY, tiny_config
from test_hf_refusals import refused
from test_hf_trainers import data, tokenizer
from tiny import assert_exact, build, random_documents
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

import packattn
from ranks import gather, on_four_ranks, on_two_ranks, shared_folder

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.xdist_group("balance")

# With two rows a micro-batch and two of those a step, the last batch and the last step are short on two ranks or four.
LENGTHS = random.Random(0).choices([3, 4, 6, 9, 14, 40], k=19)
TEXTS, ANSWERS, OTHERS = (random_documents(LENGTHS[::step], seed) for seed, step in enumerate((1, -1, 1)))
OPTIONS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
OPTIONS |= {"learning_rate": 0.05, "optim": "sgd", "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
OPTIONS |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "output_dir": tempfile.gettempdir()}


def spelled(documents):
    return [" " + " ".join(map(str, ids.tolist())) for ids in documents]


def make(kind, name="llama", backend="packattn_auto", changes=None, layers=2, load=build, **options):
    config = tiny_config(name, layers, vocab_size=VOCABULARY + 2, pad_token_id=VOCABULARY, **changes or {})
    options = OPTIONS | ({"ddp_backend": "gloo"} if dist.is_initialized() else {}) | options
    words = tokenizer()
    pairs = data(prompt=spelled(TEXTS), chosen=spelled(ANSWERS), rejected=spelled(OTHERS))
    if kind == "reward":
        config.num_labels = 1
        model = build(config, backend, AutoModelForSequenceClassification)
        return trl.RewardTrainer(model, trl.RewardConfig(**options), train_dataset=pairs, processing_class=words)
    model = load(config, backend, AutoModelForCausalLM)
    if kind == "dpo":
        reference, arguments = build(config, backend), trl.DPOConfig(**options)
        return trl.DPOTrainer(model, reference, arguments, train_dataset=pairs, processing_class=words)
    if kind == "sft":
        texts = data(text=spelled(TEXTS))
        return trl.SFTTrainer(model, trl.SFTConfig(**options), train_dataset=texts, processing_class=words)
    collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    collator = transformers.DataCollatorWithFlattening() if kind == "flattened" else collator
    return Trainer(model, TrainingArguments(**options), collator, [{"input_ids": ids.tolist()} for ids in TEXTS])


def weights(model):
    parts = [each.detach() for each in model.parameters()]
    return torch.cat([(each.full_tensor() if isinstance(each, DTensor) else each).flatten() for each in parts])


def train(trainer, split=None, **options):
    """The whole run's update, each step's loss and norm, and the tokens that this rank's layers saw at each call."""
    before, seen = weights(trainer.model), []
    layer = next(each for each in trainer.model.modules() if isinstance(each, torch.nn.Embedding))
    layer.register_forward_hook(packattn.tokenwise(lambda _, args, output: seen.append(args[0].numel())))
    if split:
        packattn.balance(trainer, split)
    trainer.train(**options)
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    steps = torch.tensor([[entry["loss"], entry["grad_norm"], entry.get("num_tokens", 0)] for entry in logs])
    return weights(trainer.model) - before, steps, torch.tensor(seen)


def assert_same_run(kind, split=1, **options):
    """Returns the tokens of each rank's calls, balanced and not."""
    actual, expected = train(make(kind, **options), split), train(make(kind, **options))
    assert expected[0].abs().max() > 1e-3
    assert_exact(actual[0], expected[0])
    torch.testing.assert_close(actual[1][:, :2], expected[1][:, :2], rtol=1e-4, atol=1e-6)
    # In an epoch's last step, TRL counts the tokens of only some ranks.
    assert actual[1][0, 2] == expected[1][0, 2]
    return [gather(run[2][None]) for run in (actual, expected)]


@pytest.mark.parametrize("kind", ["plain", "flattened", "sft", "dpo", "reward"])
@on_two_ranks
def test_the_same_update_with_less_waiting(kind):
    balanced, drawn = assert_same_run(kind)
    # The first steps learn what may be dropped and shared.
    assert balanced[:, 2:].amax(0).sum() < 0.97 * drawn[:, 2:].amax(0).sum()


@pytest.mark.parametrize(
    "options",
    [
        {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"},
        {"dataloader_drop_last": True},
        {"train_sampling_strategy": "group_by_length"},
        {"accelerator_config": {"split_batches": True}, "per_device_train_batch_size": 4},
        {"accelerator_config": {"use_seedable_sampler": False}},
        {"label_smoothing_factor": 0.1},
    ],
    ids=lambda options: str(next(iter(options.items()))),
)
@on_two_ranks
def test_other_ways_to_draw_the_rows(options):
    torch.multiprocessing.current_process().daemon = False  # So that it may have workers.
    assert_same_run("plain", **options)


@pytest.mark.parametrize("split", [1, 2])
@on_two_ranks
def test_resuming_within_the_second_epoch(split):
    with shared_folder() as folder:
        options = {"output_dir": folder, "save_strategy": "steps", "save_steps": 4}
        expected = train(make("plain", **options))[0]
        dist.barrier()
        resumed = make("plain", **options | {"save_strategy": "no"})
        assert_exact(train(resumed, split, resume_from_checkpoint=f"{folder}/checkpoint-4")[0], expected)


@pytest.mark.parametrize("kind", ["plain", "flattened", "sft", "dpo", "reward"])
@on_two_ranks
def test_split_gives_the_same_update_from_half_the_tokens(kind):
    split, drawn = assert_same_run(kind, 2)
    assert split[:, 4:].max() <= 0.6 * drawn[:, 2:].max()


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "nemotron_h", "kimi_linear", "mistral"])
@pytest.mark.parametrize("kind", ["flattened", "dpo"])
@on_two_ranks
@pytest.mark.slow_after(6)
def test_split_hybrids_and_windows(kind, name):
    split, drawn = assert_same_run(kind, 2, name=name, num_train_epochs=1)
    assert split[:, 4:].max() <= 0.6 * drawn[:, 2:].max()


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
@on_two_ranks
def test_split_keeps_little_more_than_half_for_the_backward(name):
    """In the backbone, and without the weights."""
    kept = []
    for split in (1, 2):
        trainer = make(
            "plain",
            name,
            changes={"hidden_size": 64, "intermediate_size": 192},
            layers=4,
            max_steps=2,
            gradient_accumulation_steps=1,
        )
        trainer.train_dataset = [{"input_ids": ids.tolist()} for ids in random_documents([60] * 8)]
        storages, peaks = {}, []

        def keep(tensor, storages=storages):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        def count(backbone, *_, storages=storages, peaks=peaks):
            own = {each.untyped_storage().data_ptr() for each in backbone.parameters()}
            peaks.append(sum(storage.nbytes() for address, storage in storages.items() if address not in own))

        trainer.model.register_forward_pre_hook(lambda *_, storages=storages: storages.clear())
        trainer.model.model.register_forward_hook(count)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            train(trainer, split)
        kept.append(peaks[-1])
    assert 0 < kept[1] <= 0.6 * kept[0], kept


def load_sharded(config, backend, cls):
    with shared_folder() as folder:
        build(config, backend, cls).save_pretrained(folder)
        dist.barrier()
        options = {"distributed_config": DistributedConfig(fsdp_size=2), "attn_implementation": backend}
        return cls.from_pretrained(folder, **options)


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="Its Trainer has no FSDP2 on a CPU")
@pytest.mark.parametrize(("kind", "split"), [("sft", 1), ("dpo", 2)])
@on_two_ranks
def test_fsdp2(kind, split):
    sharded = make(kind, load=load_sharded)
    assert all(isinstance(each, DTensor) for each in sharded.model.parameters())
    assert_exact(train(sharded, split)[0], train(make(kind))[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "split"),
    [
        *((kind, "llama", split) for kind in ("plain", "sft", "dpo", "reward") for split in (1, 2)),
        *(("dpo", name, 4) for name in ("qwen3_5_text", "lfm2", "nemotron_h")),
    ],
)
@on_four_ranks
def test_four_ranks(kind, name, split):
    assert_same_run(kind, split, name=name)


def test_what_cannot_be_kept_the_same_or_dealt_is_refused():
    class Own(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    def changed(trainer, **attributes):
        vars(trainer).update(attributes)
        return trainer

    plain, rated = make("plain"), data(prompt=spelled(TEXTS), completion=spelled(ANSWERS), label=[True] * len(TEXTS))
    masked = build(tiny_config("bert"), "packattn_auto", transformers.AutoModelForMaskedLM)
    kto = trl.KTOTrainer(
        plain.model, make("plain").model, trl.KTOConfig(**OPTIONS), train_dataset=rated, processing_class=tokenizer()
    )
    for cause, trainer in [
        ("KTO estimates", kto),
        ('loss_type="aot"', make("dpo", loss_type=["sigmoid", "aot"])),
        ("a compute_loss of its own", Own(make("plain").model, plain.args, train_dataset=plain.train_dataset)),
        ("compute_loss_func", changed(make("plain"), compute_loss_func=min)),
        ("a mean over the tokens of one micro-batch", Trainer(masked, plain.args, train_dataset=plain.train_dataset)),
        ("average_tokens_across_devices", make("plain", average_tokens_across_devices=False)),
        ("cannot be a stream", changed(make("plain"), train_dataset=rated.to_iterable_dataset())),
        ("packattn_auto", make("plain", backend="sdpa")),
    ]:
        with refused(cause):
            packattn.balance(trainer)
    with refused("divides the 1 ranks"):
        packattn.balance(make("plain"), split=2)
    with pytest.raises(TypeError, match="got the class Trainer"):
        packattn.balance(Trainer)


def test_a_loss_of_the_users_own_is_refused():
    class Wrapper(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

    class Subclass(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            return super().forward(**inputs)

    plain, patched = make("plain"), make("plain").model
    plain.model.loss_function = lambda logits, **_: logits.mean()
    patched.forward = lambda forward=patched.forward, **inputs: forward(**inputs)
    subclass = Subclass._from_config(tiny_config("llama"), attn_implementation="packattn_auto")
    for model in (plain.model, patched, subclass, Wrapper(make("plain").model)):
        with refused("of your own"):
            packattn.balance(Trainer(model, plain.args, train_dataset=plain.train_dataset))
    with refused("does not know its loss"):
        packattn.balance(make("plain", "xlm"))


def loader_of(model, collator, rows, **options):
    trainer = Trainer(model, TrainingArguments(**OPTIONS | options), collator, rows)
    packattn.balance(trainer)
    return trainer.get_train_dataloader()


@pytest.mark.parametrize(
    ("side", "label", "names", "cause"),
    [
        ("left", -100, ("attention_mask", "labels"), "pads on the left"),
        ("left", -100, ("labels",), "pads on the left"),
        ("right", 0, ("attention_mask", "labels"), "labels to the padding"),
        ("right", -100, (), "without a 2-D attention_mask"),
    ],
)
def test_padding_that_counts_is_refused_unless_it_is_fixed(side, label, names, cause):
    def collate(rows, **options):
        batch = tokenizer().pad(rows, padding_side=side, return_tensors="pt", **options)
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, label)
        return {name: batch[name] for name in ("input_ids", *names)}

    plain = make("plain")
    with refused(cause):
        loader_of(plain.model, collate, plain.train_dataset)
    assert loader_of(plain.model, collate, plain.train_dataset, per_device_train_batch_size=1)
    assert loader_of(plain.model, lambda rows: collate(rows, padding="max_length", max_length=40), plain.train_dataset)


@pytest.mark.parametrize("as_list", [False, True])
def test_a_classifier_needs_every_label(as_list):
    model = build(tiny_config("bert"), "packattn_auto", transformers.AutoModelForMultipleChoice)
    choices = [[one.tolist(), other.tolist()] for one, other in zip(TEXTS, ANSWERS, strict=True)]

    def load(last):
        rows = data(input_ids=choices, label=[0] * (len(choices) - 1) + [last])
        return loader_of(model, transformers.DataCollatorForMultipleChoice(tokenizer()), [*rows] if as_list else rows)

    assert len(load(1)) == 10
    with refused("the label -100"):
        load(-100)


def test_a_routers_loss_is_warned_of():
    with pytest.warns(UserWarning, match="router's loss"):
        packattn.balance(make("plain", "mixtral", changes={"output_router_logits": True}))


def test_one_process_trains_as_before():
    assert train(make("sft", max_steps=1), 1)[0].equal(train(make("sft", max_steps=1))[0])


def test_a_reward_models_margin_does_not_stop_the_packing():
    trainers = [make("reward", backend=backend, max_steps=2) for backend in ("packattn_auto", "sdpa")]
    for trainer in trainers:
        trainer.train_dataset = trainer.train_dataset.add_column("margin", [0.5] * len(TEXTS))
    assert_exact(train(trainers[0], 1)[0], train(trainers[1])[0])
    saved = packattn.savings(trainers[0].model)
    assert saved.tokens_computed < saved.tokens_given
