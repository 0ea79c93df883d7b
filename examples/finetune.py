"""Fine-tune a language model on packed documents, as one compiled graph.

With no arguments it trains SmolLM2-135M-Instruct on the docstrings of Python's standard library.
"""

import ast
import glob
import itertools
import random
import sysconfig
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from training import Training, make_parser, parse, positive
from transformers import DataCollatorWithFlattening

import packattn

Batch = dict[str, torch.Tensor]

# Without these, "None" would be read as a missing value, and a spare column as the rows' names.
TABLE = {"na_filter": False, "index_col": False}
READERS: dict[str, tuple[str, dict[str, Any]]] = {
    ".jsonl": ("from_json", {}),
    ".json": ("from_json", {}),
    ".csv": ("from_csv", TABLE),
    ".tsv": ("from_csv", TABLE | {"sep": "\t"}),
    ".txt": ("from_text", {"encoding": "utf-8-sig"}),
    ".parquet": ("from_parquet", {}),
}


def docstrings() -> list[str]:
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
                found.append(text)
    return found


def read_texts(source: str, column: str) -> list[str]:
    """One document a record, from a file or from a data set on the Hugging Face Hub."""
    try:
        import datasets
    except ModuleNotFoundError:
        raise ValueError("this option needs `pip install datasets`") from None

    path = Path(source).absolute()
    if path.suffix.lower() in READERS:
        if not path.is_file():
            raise ValueError("there is no such file")
        if not path.stat().st_size:
            raise ValueError("it holds no text")
        reader, options = READERS[path.suffix.lower()]
        with warnings.catch_warnings():
            # A first row with a stray comma would otherwise lose its end.
            warnings.filterwarnings("error", "Length of header")
            records = getattr(datasets.Dataset, reader)(glob.escape(str(path)), **options)
    elif path.is_file():
        raise ValueError(f"a file's name must end in one of {', '.join(READERS)}")
    else:
        records = datasets.load_dataset(source, split="train")
    if column not in records.column_names:
        raise ValueError(f"there is no column {column!r}: choose one of {records.column_names} with --column")
    for number, text in enumerate(records[column], 1):
        if not isinstance(text, str | None):
            raise ValueError(f"record {number}'s {column!r} is not text: {text!r:.60}")
    return [text for text in records[column] if text and text.strip()]


def tokenize(texts: Iterable[str], tokenizer: Any, length: int) -> Iterator[list[int]]:
    """A text that is longer than a pack becomes several documents."""
    for text in texts:
        ids = [*tokenizer(text, verbose=False)["input_ids"], tokenizer.eos_token_id]
        yield from (ids[start : start + length] for start in range(0, len(ids) - 1, length))


def fill_packs(documents: Iterable[list[int]], length: int) -> Iterator[list[list[int]]]:
    pack: list[list[int]] = []
    for document in documents:
        if sum(map(len, pack)) + len(document) > length:
            yield pack
            pack = []
        pack.append(document)
    if pack:
        yield pack


def collate(pack: list[list[int]], length: int, device: torch.device) -> Batch:
    batch = DataCollatorWithFlattening()([{"input_ids": document} for document in pack])
    return {name: tensor.to(device) for name, tensor in packattn.pad_packed(batch, length).items()}


@torch.no_grad()
def mean_loss(model: torch.nn.Module, batches: list[Batch]) -> float:
    counts = [int((batch["labels"][:, 1:] != -100).sum()) for batch in batches]
    return sum(float(model(**batch).loss) * count for batch, count in zip(batches, counts, strict=True)) / sum(counts)


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__, steps=20, learning_rate=1e-4)
    parser.add_argument("--data", help="a Hub data set, or a UTF-8 .jsonl, .json, .csv, .tsv, .txt or .parquet file")
    parser.add_argument("--column", default="text", help="the field of --data that holds each document")
    parser.add_argument("--tokens", type=positive, default=4096 if torch.cuda.is_available() else 512, help="in a step")
    args = parse(parser, arguments)
    if args.tokens < 2:
        parser.error("--tokens must be at least 2")
    try:
        texts = docstrings() if args.data is None else read_texts(args.data, args.column)
    except Exception as error:  # Each format's reader has its own exceptions, and datasets wraps them.
        parser.error(f"--data {args.data}: {error.__cause__ or error}")
    run = Training(parser, args)
    model, tokenizer = run.model, run.tokenizer

    random.Random(0).shuffle(texts)
    packs = list(itertools.islice(fill_packs(tokenize(texts, tokenizer, args.tokens), args.tokens), args.steps + 1))
    if len(packs) < 2:
        parser.error(f"the {len(texts)} documents do not fill two packs of {args.tokens} tokens: lower --tokens")
    held_out, *training = (collate(pack, args.tokens, model.device) for pack in packs)

    with run.autocast:
        before = mean_loss(model, [held_out])
        alone = mean_loss(model, [collate([document], len(document), model.device) for document in packs[0]])
    print(f"Held-out loss of {len(packs[0])} documents: {before:.4f} packed, {alone:.4f} each alone")

    for step, batch in zip(range(1, args.steps + 1), itertools.cycle(training)):
        start = time.perf_counter()
        loss = run.forward(**batch, use_cache=False).loss
        run.update(loss)
        documents = int((batch["attention_mask"] & (batch["position_ids"] == 0)).sum())
        print(
            f"step {step:3}  {documents:3} documents  loss {loss:.4f}  {time.perf_counter() - start:.2f} s", flush=True
        )

    with run.autocast:
        print(f"Held-out loss: {before:.4f} before, {mean_loss(model.eval(), [held_out]):.4f} after")
    run.finish()


if __name__ == "__main__":
    main()
