"""The jobs of sentence-transformers that the benchmark times."""

from typing import Any

from sentence_transformers import (
    CrossEncoder,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from steps.trainer_steps import Contender, Figures, Job, spell


def embedding(job: Job, backend: str) -> Any:
    for part in (job.model("sdpa"), job.tokenizer()):
        part.save_pretrained(job.folder)
    model = SentenceTransformer(str(job.folder), device=job.args.device, model_kwargs={"attn_implementation": backend})
    config = SentenceTransformerTrainingArguments(**job.options())
    return SentenceTransformerTrainer(model, config, job.dataset(), loss=MultipleNegativesRankingLoss(model))


class Reranker(Contender):
    """sentence-transformers' `CrossEncoder` on a causal model, which reads the query and then a passage."""

    def __init__(self, job: Job, backend: str) -> None:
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
