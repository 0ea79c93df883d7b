"""`group_by_prompt` changes which rows share a micro-batch, and not what an optimizer step trains on."""

import itertools
import tempfile
import warnings

import pytest
import torch
from shrink import VOCABULARY, tiny_config
from test_hf_trainers import TEXTS, data, tokenizer
from tiny import assert_exact, build

import packattn
from ranks import on_two_ranks

trl = pytest.importorskip("trl")


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def make_trainer(folder, kind="GRPO", backend="eager", model_type="mistral", cls=None, prompts=TEXTS, **changes):
    """Four completions of each prompt, in micro-batches of four. They end at different lengths."""
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "num_generations": 4}
    options |= {"max_steps": 2, "max_completion_length": 6, "learning_rate": 0.1, "optim": "sgd", "beta": 0.0}
    options |= {"save_strategy": "no", "report_to": "none", "use_cpu": True, "bf16": False, "disable_tqdm": True}
    arguments = getattr(trl, f"{kind}Config")(str(folder), gradient_checkpointing=False, **options | changes)
    model = build(tiny_config(model_type, vocab_size=VOCABULARY + 2, num_hidden_layers=1), backend)
    model.generation_config.eos_token_id = list(range(0, VOCABULARY, 3))
    cls = cls or getattr(trl, f"{kind}Trainer")
    return cls(model, reward, arguments, data(prompt=prompts), processing_class=tokenizer())


def train(trainer, grouped, **options):
    """Each optimizer step's micro-batches, and the change in the weights."""
    steps, compute_loss = {}, trainer.compute_loss

    def record(model, inputs, **kwargs):
        steps.setdefault(trainer.state.global_step, []).append(inputs)
        return compute_loss(model, inputs, **kwargs)

    trainer.compute_loss = record
    if grouped:
        packattn.group_by_prompt(trainer)
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters())
    trainer.train(**options)
    return list(steps.values()), torch.nn.utils.parameters_to_vector(trainer.model.parameters()) - before


def texts(batch, part):
    return [ids[mask != 0].tolist() for ids, mask in zip(batch[f"{part}_ids"], batch[f"{part}_mask"], strict=True)]


def rows(step):
    parts = (zip(texts(b, "prompt"), texts(b, "completion"), b["advantages"].tolist(), strict=True) for b in step)
    return sorted(itertools.chain(*parts))


def prompts_computed(steps):
    return sum(len({*map(tuple, texts(batch, "prompt"))}) for step in steps for batch in step)


def compare(make, **options):
    """Returns the grouped steps, after checking them against TRL's own."""
    (plain, expected), (grouped, change) = (train(make(), each, **options) for each in (False, True))
    assert [*map(rows, grouped)] == [*map(rows, plain)]
    assert [[sorted(batch) for batch in step] for step in grouped] == [[sorted(b) for b in step] for step in plain]
    assert prompts_computed(grouped) <= prompts_computed(plain)
    assert_exact(change, expected)
    return grouped


@pytest.mark.parametrize(
    ("kind", "options"),
    [("RLOO", {}), *(("GRPO", {"loss_type": name}) for name in ("dapo", "grpo", "dr_grpo", "cispo", "sapo", "luspo"))],
)
def test_each_micro_batch_has_one_prompt_and_the_update_is_the_same(tmp_path, kind, options):
    steps = compare(lambda: make_trainer(tmp_path, kind, **options))
    assert prompts_computed(steps) == 2 * 3


@pytest.mark.parametrize(
    ("generation", "accumulation", "iterations"), [(4, 2, 1), (2, 4, 1), (3, 2, 2), (2, 3, 2), (2, 5, 3), (3, 1, 1)]
)
def test_steps_keep_their_rows_however_they_lie_across_generations(tmp_path, generation, accumulation, iterations):
    options = {"steps_per_generation": generation, "gradient_accumulation_steps": accumulation, "max_steps": 4}
    compare(lambda: make_trainer(tmp_path, num_iterations=iterations, **options))


def test_steps_keep_their_rows_after_an_epoch_with_a_short_last_step(tmp_path):
    options = {"steps_per_generation": 3, "gradient_accumulation_steps": 2, "max_steps": 4}
    steps = compare(lambda: make_trainer(tmp_path, prompts=TEXTS[:3], **options))
    assert [*map(len, steps)] == [2, 1, 2, 1]


def test_a_run_that_resumes_within_a_generation(tmp_path):
    options = {"steps_per_generation": 4, "gradient_accumulation_steps": 2}
    make_trainer(tmp_path, save_strategy="steps", save_steps=1, **options).train()
    checkpoint = str(tmp_path / "checkpoint-1")
    compare(lambda: make_trainer(tmp_path, max_steps=3, **options), resume_from_checkpoint=checkpoint)


@pytest.mark.parametrize("multiple", [None, 2])
def test_a_micro_batch_is_as_wide_as_its_longest_completion(tmp_path, multiple):
    options = {"max_completion_length": 12, "num_iterations": 2, "pad_to_multiple_of": multiple}
    batches = [batch for step in compare(lambda: make_trainer(tmp_path, **options)) for batch in step]
    widths = [batch["old_per_token_logps"].shape[1] for batch in batches]
    longest, multiple = [max(map(len, texts(batch, "completion"))) for batch in batches], multiple or 1
    assert widths == [-(-length // multiple) * multiple for length in longest] and len(set(widths)) > 1


def test_pictures_stay_with_their_rows_and_tell_equal_prompts_apart(tmp_path):
    class WithPictures(trl.GRPOTrainer):
        """A row's picture names its group and its advantage."""

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch | {"images": [[(row // 4, each)] for row, each in enumerate(batch["advantages"].tolist())]}

        def _get_image_inputs(self, images, input_ids):
            return {}

    for step in compare(lambda: make_trainer(tmp_path, cls=WithPictures, prompts=TEXTS[:1] * 6)):
        for group, batch in enumerate(step):
            assert batch["images"] == [[(group, each)] for each in batch["advantages"].tolist()]


def test_evaluation_and_a_second_run_and_a_second_call(tmp_path):
    trainer, plain = make_trainer(tmp_path, max_steps=1), make_trainer(tmp_path, max_steps=1)
    packattn.group_by_prompt(trainer)
    losses = []
    for each in (trainer, plain):
        torch.manual_seed(0)
        losses.append(each.evaluate(data(prompt=TEXTS[:2]))["eval_loss"])
    assert losses[0] == losses[1]
    assert [prompts_computed(train(trainer, grouped=True)[0][:1]) for _ in range(2)] == [3, 3]


@on_two_ranks
def test_two_processes():
    """The middle prompt has half of its completions on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        steps = compare(lambda: make_trainer(folder, num_generations=8, max_steps=1))
    assert prompts_computed(steps) == 3


@pytest.mark.parametrize(
    ("options", "term"),
    [
        ({"loss_type": "bnpo"}, "bnpo"),
        ({"top_entropy_quantile": 0.2}, "top_entropy_quantile"),
        ({"entropy_coef": 0.1}, "entropy bonus"),
        ({"model_type": "mixtral", "router_aux_loss_coef": 0.1}, "router's loss"),
    ],
)
def test_a_term_that_depends_on_the_micro_batch_is_named(tmp_path, options, term):
    with pytest.warns(UserWarning, match=f"packattn: .*{term}"):
        packattn.group_by_prompt(make_trainer(tmp_path, **options))
    alone = make_trainer(tmp_path, gradient_accumulation_steps=1, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        packattn.group_by_prompt(alone)


def test_what_cannot_be_grouped_is_refused(tmp_path, monkeypatch):
    class Reordering(trl.GRPOTrainer):
        def _prepare_inputs(self, batch):
            return super()._prepare_inputs(batch[::-1])

    trainer = make_trainer(tmp_path)
    for wrong, found in (
        (None, "a NoneType"),
        (trl.GRPOTrainer, "the class GRPOTrainer"),
        (trainer.args, "GRPOConfig"),
    ):
        with pytest.raises(TypeError, match=f"packattn: trainer must be .*{found}"):
            packattn.group_by_prompt(wrong)
    with pytest.raises(ValueError, match="packattn: trainer, a Reordering, replaces"):
        packattn.group_by_prompt(make_trainer(tmp_path, cls=Reordering))
    monkeypatch.delattr(trainer, "_buffered_inputs")
    with pytest.raises(NotImplementedError, match=r"packattn: .* TRL \d.*_buffered_inputs"):
        packattn.group_by_prompt(trainer)
