"""The jobs without gradients that the trainers' benchmark times: `generate`, lm-evaluation-harness and a reranker."""

import logging
from typing import Any

import datasets
import torch

import packattn
from trainer_data import COMPLETIONS, NEW_TOKENS, SHOTS, Text
from trainer_report import AUTO
from trainer_steps import Contender, Figures, Job, spell

BATCH_SIZE = 16


class Generate(Contender):
    """Seeded sampling. Each prompt comes as equal rows, as TRL gives it."""

    copies = COMPLETIONS

    def __init__(self, job: Job, backend: str) -> None:
        super().__init__(job, backend)
        self.model = job.model(backend).to(job.args.device).eval()

    def train(self, index: int) -> Figures:
        args, count = self.job.args, max(2, round(NEW_TOKENS * self.job.scales[index]))
        prompts = torch.tensor([example["prompt"] for example in self.job.steps[index]], device=args.device)
        prompts = prompts.repeat_interleave(self.copies, 0)
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": True, "use_cache": True}
        torch.manual_seed(index)
        self.watch.on_step_begin()
        with torch.autocast(args.device, torch.bfloat16, enabled=args.dtype == "bfloat16"):
            tokens = self.model.generate(prompts, attention_mask=torch.ones_like(prompts), pad_token_id=0, **options)
        self.watch.on_step_end()
        # In 16 bits, rounding alone changes a draw.
        return {"tokens_checksum": hash(tuple(tokens.flatten().tolist())) % 2**32} if args.dtype == "float32" else {}


class GenerateOnce(Generate):
    copies = 1


class Harness(Contender):
    """A local multiple-choice task. Each question draws its own examples, as the harness does by default."""

    def __init__(self, job: Job, backend: str) -> None:
        from lm_eval.models.huggingface import HFLM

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
        import lm_eval.tasks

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


class Reranker(Contender):
    """sentence-transformers' `CrossEncoder` on a causal model, which reads the query and then a passage."""

    def __init__(self, job: Job, backend: str) -> None:
        from sentence_transformers import CrossEncoder

        super().__init__(job, backend)
        tokenizer = job.tokenizer()
        tokenizer.add_tokens(["yes", "no"])
        model = job.model("sdpa")
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for part in (model, tokenizer):
            part.save_pretrained(job.folder)
        options = {"attn_implementation": backend, "dtype": job.args.dtype}
        self.model = CrossEncoder(str(job.folder), device=job.args.device, model_kwargs=options)

    def train(self, index: int) -> Figures:
        queries = [[spell(text) for text in example.values()] for example in self.job.steps[index]]
        self.watch.on_step_begin()
        ranked = [self.model.rank(query, passages, show_progress_bar=False) for query, *passages in queries]
        self.watch.on_step_end()
        scores = [float(each["score"]) * (1 + each["corpus_id"]) for ranking in ranked for each in ranking]
        return {"score": sum(scores) / len(scores)}
