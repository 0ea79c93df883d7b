"""`Trainer` and TRL give the loss and gradient norm that they give under eager attention on padded batches."""

import pytest
import tokenizers
import torch
import transformers
from shrink import VOCABULARY
from tiny import pair, random_documents

DOCUMENTS = random_documents((11, 4, 21, 6, 15, 9, 3, 12))
TEXTS = [" ".join(map(str, document.tolist())) for document in DOCUMENTS]


@pytest.fixture
def options(tmp_path):
    """Two steps, each on all of the data."""
    return {
        "output_dir": tmp_path,
        "per_device_train_batch_size": len(DOCUMENTS),
        "max_steps": 2,
        "learning_rate": 0.1,
        "optim": "sgd",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "bf16": False,
    }


@pytest.fixture
def trl():
    return pytest.importorskip("trl")


def data(**columns):
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def models():
    return pair("mistral", vocab_size=VOCABULARY + 2)


def train(trainer):
    torch.manual_seed(0)
    trainer.train()
    steps = [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history if "loss" in entry]
    assert len(steps) == 2 and all(norm > 1e-3 for _, norm in steps)
    return torch.tensor(steps)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def test_trainer(options):
    pytest.importorskip("accelerate")
    model, eager = models()
    rows = [{"input_ids": document.tolist(), "labels": document.tolist()} for document in DOCUMENTS]
    options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(**options)
    assert_same(
        train(transformers.Trainer(model, arguments, transformers.DataCollatorWithFlattening(), rows)),
        train(transformers.Trainer(eager, arguments, transformers.DataCollatorForSeq2Seq(tokenizer()), rows)),
    )


@pytest.mark.parametrize(
    ("packing", "lora"),
    [
        ({}, False),
        ({"packing": True, "max_length": 32}, False),
        ({"padding_free": True}, False),
        ({"packing": True}, True),
    ],
    ids=["padded", "packing", "padding-free", "LoRA"],
)
def test_sft(trl, options, packing, lora):
    def run(model, **packing):
        torch.manual_seed(0)
        adapter = None
        if lora:
            adapter = pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        arguments = trl.SFTConfig(**options, **{"max_length": 64 if packing.get("packing") else None} | packing)
        dataset = data(text=TEXTS)
        return train(
            trl.SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer(), peft_config=adapter)
        )

    model, eager = models()
    assert_same(run(model, **packing), run(eager))


def test_dpo(trl, options):
    dataset = data(prompt=TEXTS, chosen=[f" {text}" for text in TEXTS[::-1]], rejected=[f" {text}" for text in TEXTS])

    def run(model, reference):
        arguments = trl.DPOConfig(**options)
        return train(trl.DPOTrainer(model, reference, arguments, train_dataset=dataset, processing_class=tokenizer()))

    assert_same(*map(run, models(), models()))


def test_grpo(trl, options):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    def run(model):
        arguments = trl.GRPOConfig(**options, num_generations=2, max_completion_length=9)
        return train(trl.GRPOTrainer(model, reward, arguments, data(prompt=TEXTS), processing_class=tokenizer()))

    assert_same(*map(run, models()))
