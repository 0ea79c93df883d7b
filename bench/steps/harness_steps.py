"""lm-evaluation-harness, as the benchmark times it."""

import logging
from typing import Any

import datasets
import lm_eval.tasks
from lm_eval.models.huggingface import HFLM

import packattn
from steps.trainer_data import BATCH_SIZE, SHOTS, Text
from steps.trainer_report import AUTO
from steps.trainer_steps import Contender, Figures, Job, spell


class Harness(Contender):
    """A local multiple-choice task. Each question draws its own examples, as the harness does by default."""

    def __init__(self, job: Job, backend: str) -> None:
        super().__init__(job, backend)
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        self.model = job.model(backend).to(job.args.device).eval()
        precision = job.args.dtype if job.args.dtype != "float32" else None
        self.harness = HFLM(
            self.model, tokenizer=job.tokenizer(), batch_size=BATCH_SIZE, mixed_precision_dtype=precision
        )
        if backend == AUTO:
            packattn.group_by_prompt(self.harness)

    def train(self, index: int) -> Figures:
        def rows(examples: list[dict[str, Text]]) -> Any:
            texts = [[spell(text).strip() for text in example.values()] for example in examples]
            return datasets.Dataset.from_list([{"question": first, "choices": rest} for first, *rest in texts])

        examples = self.job.steps[index]
        splits = datasets.DatasetDict(train=rows(examples[: 4 * SHOTS]), test=rows(examples[4 * SHOTS :]))
        task = {"task": "local", "custom_dataset": lambda **_: splits, "training_split": "train", "test_split": "test"}
        task |= {
            "output_type": "multiple_choice",
            "doc_to_text": "question",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
        }
        tasks = lm_eval.tasks.TaskManager(include_defaults=False)
        self.watch.on_step_begin()
        results = lm_eval.simple_evaluate(
            self.harness, tasks=[task], num_fewshot=SHOTS, bootstrap_iters=0, task_manager=tasks
        )
        self.watch.on_step_end()
        scores = [score for sample in results["samples"]["local"] for score, _ in sample["filtered_resps"]]
        return {"score": sum(scores) / len(scores), "accuracy": results["results"]["local"]["acc,none"]}
