"""A model on a batch that is split along its tokens gets what eager attention gives each document alone."""

import tempfile

import pytest
import torch
import torch.distributed as dist
import transformers
from test_hf_parallel import shard, take_gradients
from tiny import (
    LENGTHS,
    alone,
    assert_exact,
    build,
    count_calls,
    gradients,
    loss_alone,
    pack,
    padded,
    pair,
    random_documents,
    without,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

import packattn
from packattn import gather_tokens, split_batch
from ranks import on_two_ranks, total


def assert_split_is_exact(model, eager, documents, batch, averaged=False):
    output, expected = model(**split_batch(batch)), loss_alone(eager, documents)
    output.loss.backward()
    assert_exact(total(output.loss) / 2, expected)
    assert_exact(take_gradients(model) if averaged else total(take_gradients(model)) / 2, gradients(eager, expected))
    return gather_tokens(output.logits, batch["input_ids"].shape[1], dim=1)


MODELS = {
    "llama": dict(hidden_size=36, num_attention_heads=9, num_key_value_heads=3),
    "gemma2": {},  # windows and softcap
    "gpt_oss": {},  # sinks and experts
    "gpt2": {},  # learned positions
    "gpt_bigcode": {},  # one key head
    "gemma3": {},  # a model within a model
    "gemma4_unified": {},  # a mask that indexes a tensor of blocks
    "lfm2": {},  # a convolution
    "qwen3_5_text": {},  # the gated delta rule
    "nemotron_h": {},  # Mamba-2
}


@pytest.mark.parametrize("model_type", MODELS)
@on_two_ranks
def test_logits_loss_and_gradients(model_type):
    """The 39 tokens are cut within the third document."""
    (model, eager), documents = pair(model_type, **MODELS[model_type]), random_documents()
    logits = assert_split_is_exact(model, eager, documents, pack(documents))
    assert_exact(logits[0], alone(eager, documents))


@on_two_ranks
def test_every_way_to_mark_documents():
    model, eager = pair("mistral")
    for lengths in (LENGTHS, (40,), (20, 20), (2,), (5, *[1] * 20)):
        documents = random_documents(lengths)
        batch = pack(documents, return_flash_attn_kwargs=True, return_seq_idx=True)
        plain = {name: batch[name] for name in ("input_ids", "labels")}
        for marks in (
            batch,
            {"cu_seq_lens_q": batch["cu_seq_lens_q"]},
            {"seq_idx": batch["seq_idx"]},
            {"attention_mask": batch["seq_idx"] + 1},
            packattn.pad_packed(batch, 101),
        ):
            assert_split_is_exact(model, eager, documents, plain | marks)


@pytest.mark.parametrize("side", ["left", "right"])
@on_two_ranks
def test_padded_rows(side):
    (model, eager), documents = pair("gemma2"), random_documents()
    batch = padded(documents, side)
    real = batch["attention_mask"] == 1
    batch["labels"] = batch["input_ids"].masked_fill(~real | (real.cumsum(1) == 1), -100)
    assert_exact(assert_split_is_exact(model, eager, documents, batch)[real], alone(eager, documents))


@on_two_ranks
def test_labels_that_cross_documents_and_positions_that_start_at_2():
    (model, eager), documents = pair("roberta", is_decoder=True), random_documents()
    batch = pack(documents, return_seq_idx=True)
    for each, marks in ((documents, {"seq_idx": batch["seq_idx"]}), ([batch["input_ids"][0]], {})):
        assert_split_is_exact(model, eager, each, dict.fromkeys(("input_ids", "labels"), batch["input_ids"]) | marks)


@on_two_ranks
def test_given_shift_labels_and_num_items_in_batch_are_kept():
    model, batch = pair("llama")[0], pack(random_documents())
    batch |= {"shift_labels": batch["input_ids"].flip(1), "num_items_in_batch": 100}
    for inputs in (batch, without(batch, "labels")):
        assert_exact(total(model(**split_batch(inputs)).loss) / 2, model(**batch).loss)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, shard])
@on_two_ranks
def test_ddp_and_fsdp_give_the_batchs_gradient_under_checkpointing(wrap):
    (model, eager), documents = pair("gemma2"), random_documents()
    model.train().gradient_checkpointing_enable()
    assert_split_is_exact(wrap(model), eager, documents, pack(documents), averaged=True)


@on_two_ranks
def test_a_trainer_that_splits_each_batch_takes_the_steps_that_trainer_takes():
    class SplitTrainer(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            batches, step = [None] * dist.get_world_size(), super().training_step
            dist.all_gather_object(batches, inputs)
            return sum(step(model, split_batch(batch), num_items_in_batch) for batch in batches)

    rows = [{"input_ids": document.tolist()} for document in random_documents(range(2, 18))]
    results = []
    for cls in (transformers.Trainer, SplitTrainer):
        model = pair("llama")[0]
        with tempfile.TemporaryDirectory() as folder:
            options = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, logging_steps=1, optim="sgd")
            options |= dict(learning_rate=0.1, num_train_epochs=1, save_strategy="no", use_cpu=True, ddp_backend="gloo")
            trainer = cls(
                model,
                transformers.TrainingArguments(folder, **options),
                transformers.DataCollatorWithFlattening(),
                rows,
            )
            trainer.train()
        assert trainer.args.world_size == 2
        results.append(torch.tensor([[log["loss"], log["grad_norm"]] for log in trainer.state.log_history[:2]]))
    assert_exact(*results)


@on_two_ranks
def test_one_graph_serves_every_packing():
    model, eager = pair("llama", layers=1)
    model.compile(fullgraph=True, backend="aot_eager")
    for lengths, stance in ((LENGTHS, "default"), ((2, 30), "fail_on_recompile")):
        documents = random_documents(lengths)
        with torch.compiler.set_stance(stance):
            assert_split_is_exact(model, eager, documents, packattn.pad_packed(pack(documents), 48))


@on_two_ranks
def test_one_plan_a_forward_and_two_exchanges_a_layer():
    model, batch = pair("llama", layers=3)[0], split_batch(pack(random_documents()))
    with torch.inference_mode(), count_calls("plan_intervals") as plans:
        model(**batch)
    with CommDebugMode() as communication:
        assert model(**batch).past_key_values is None
    assert (len(plans.calls), communication.get_total_counts()) == (1, 6)


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
@on_two_ranks
def test_encoders(model_type):
    (model, eager), documents = pair(model_type, AutoModelForMaskedLM), random_documents()
    batch = split_batch(pack(documents))
    logits = gather_tokens(model(**without(batch, "labels")).logits, sum(LENGTHS), dim=1)
    assert_exact(logits[0], alone(eager, documents))
    with pytest.raises(ValueError, match="does not use shift_labels"):
        model(**batch)


@on_two_ranks
def test_a_tree_of_shared_prefixes():
    model, eager = pair("gemma2")
    prompt, *completions = random_documents((12, 9, 11, 3))
    sequences = [torch.cat([prompt, completion]) for completion in completions]
    tree = packattn.pack_prefixes(sequences)
    logits = gather_tokens(model(**split_batch(tree.inputs)).logits, tree.inputs["input_ids"].shape[1], dim=1)
    assert_exact(torch.cat(tree.unpack(logits)), alone(eager, sequences))
    (-torch.cat(tree.log_probs(logits)).mean()).backward()
    assert_exact(total(take_gradients(model)) / 2, gradients(eager, loss_alone(eager, sequences)))


@on_two_ranks
def test_models_that_a_split_would_make_wrong_are_refused_even_on_one_document():
    batch = without(split_batch(pack(random_documents((40,)))), "labels")
    types = {"token_type_ids": torch.ones_like(batch["input_ids"])}
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    for message, model, inputs in (
        ("cannot be split .* has linear_attention layers", pair("jamba")[0], {}),
        ("cannot be split .* one result a row", pair("llama", AutoModelForSequenceClassification)[0], {}),
        ("cannot be split .* rotary", pair("llama", rope_parameters=rope, max_position_embeddings=30)[0], {}),
        ("auxiliary loss", pair("mixtral")[0], {"output_router_logits": True}),
        ("cannot be split", pair("llama4_text")[0], {}),
        ("token_type_ids", pair("hrm_text")[0], types),
    ):
        with pytest.raises(ValueError, match=message):
            model(**batch, **inputs)


@on_two_ranks
def test_misuse_is_refused():
    (model, eager), whole = pair("llama"), pack(random_documents())
    batch = split_batch(whole)
    for other in (eager, build(eager.config, "sdpa")):
        with pytest.raises(ValueError, match="only packattn can attend across ranks"):
            other(**batch)
    for message, inputs in (
        ("cannot have a cache", batch | {"use_cache": True}),
        ("not given position_ids", without(batch, "position_ids")),
        ("not those of its attention_mask", batch | {"input_ids": whole["input_ids"]}),
        ("does not use shift_labels", without(batch, "shift_labels")),
    ):
        with pytest.raises(ValueError, match=message):
            model(**inputs)
    for message, inputs in (
        ("split already", batch),
        ("the same on every rank", pack(random_documents(seed=dist.get_rank()))),
        ("the same on every rank", pack(random_documents(LENGTHS[dist.get_rank() :]))),
        ("must hold input_ids", without(whole, "input_ids")),
        ("pixel_values cannot be split", whole | {"pixel_values": torch.zeros(2, 3, 39, 39)}),
        ("labels cannot be split", whole | {"labels": torch.tensor([1])}),
        ("attention_mask must be shaped", whole | {"attention_mask": torch.ones(1, 1, 39, 39)}),
    ):
        with pytest.raises(ValueError, match=message):
            split_batch(inputs)
