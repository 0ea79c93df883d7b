"""`generate`, as the benchmark times it."""

import torch

from steps.trainer_data import COMPLETIONS, NEW_TOKENS
from steps.trainer_steps import Contender, Figures, Job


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
