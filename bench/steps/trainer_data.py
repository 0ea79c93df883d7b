"""The random data of the trainers' benchmark, as token ids."""

import math
import random
from dataclasses import dataclass

SIGMA = 0.7
# Ids below this are the tokenizer's own: padding, the end of a text, and unknown words.
FIRST_WORD = 3
# Where all-MiniLM-L6-v2 cuts a sentence. No other text is long enough to be cut.
LONGEST_SENTENCE, LONGEST_TEXT = 256, 4096
PROMPTS, COMPLETIONS, NEW_TOKENS, SHOTS = 4, 8, 32, 5
# Of the jobs that only score.
BATCH_SIZE = 16
# `group_by_length` sorts this many batches at a time.
SORTED_BATCHES = 50

Text = list[int]
# One row of a trainer's dataset, by column.
Example = dict[str, Text]


@dataclass
class Draw:
    """Draws one optimizer step's examples. Lengths have a generator of their own, so no vocabulary changes them."""

    seed: str
    vocabulary: int
    scale: float

    def __post_init__(self) -> None:
        self.lengths, self.words = random.Random(self.seed), random.Random(f"words {self.seed}")

    def exactly(self, length: float) -> Text:
        return self.words.choices(range(FIRST_WORD, self.vocabulary), k=max(2, round(length * self.scale)))

    def about(self, mean: int, longest: int = LONGEST_TEXT) -> Text:
        return self.exactly(min(self.lengths.lognormvariate(math.log(mean) - SIGMA**2 / 2, SIGMA), longest))

    def preferences(self) -> list[Example]:
        return [{"prompt": self.about(300), "chosen": self.about(80), "rejected": self.about(80)} for _ in range(4)]

    def rollouts(self, count: int = PROMPTS, prompt: int = 1024, completion: int = 128) -> list[Example]:
        prompts = [self.exactly(prompt) for _ in range(count)]
        samples = [f"sample {number}" for number in range(COMPLETIONS)]
        return [{"prompt": each} | {name: self.exactly(completion) for name in samples} for each in prompts]

    def prompts(self, count: int = 2) -> list[Example]:
        return [{"prompt": self.exactly(512)} for _ in range(count)]

    def one_prompt(self) -> list[Example]:
        return self.prompts(1)

    def four_prompts(self) -> list[Example]:
        return self.prompts(4)

    def picture_preferences(self) -> list[Example]:
        return [{"prompt": self.about(40), "chosen": self.about(40), "rejected": self.about(40)} for _ in range(4)]

    def picture_rollouts(self) -> list[Example]:
        return self.rollouts(2, 40, NEW_TOKENS)

    def questions(self) -> list[Example]:
        """Those to draw the examples from, and then eight to answer."""
        choices = [f"choice {number}" for number in range(4)]
        return [{"question": self.about(40)} | {name: self.about(6) for name in choices} for _ in range(4 * SHOTS + 8)]

    def queries(self) -> list[Example]:
        """A query comes with its instruction."""
        passages = [f"passage {number}" for number in range(16)]
        return [{"query": self.about(100)} | {name: self.about(80) for name in passages} for _ in range(2)]

    def documents(self) -> list[Example]:
        return [{"text": self.about(200)} for _ in range(8)]

    def grouped_documents(self) -> list[Example]:
        """One of the batches that `group_by_length` would make of such documents."""
        examples = [example for _ in range(SORTED_BATCHES) for example in self.documents()]
        begin = 8 * self.lengths.randrange(SORTED_BATCHES)
        return sorted(examples, key=lambda example: len(example["text"]))[begin : begin + 8]

    def equal_documents(self) -> list[Example]:
        return [{"text": self.exactly(200)} for _ in range(8)]

    def sentence_pairs(self) -> list[Example]:
        return [{name: self.about(40, LONGEST_SENTENCE) for name in ("anchor", "positive")} for _ in range(64)]


def rows_of(examples: list[Example]) -> list[Text]:
    """One micro-batch, as a backbone gets it."""
    if "chosen" in examples[0]:
        return [example["prompt"] + example[name] for name in ("chosen", "rejected") for example in examples]
    if "prompt" in examples[0]:
        prompt, *completions = examples[0].values()
        return [prompt + completion for completion in completions]
    return [next(iter(example.values())) for example in examples]
