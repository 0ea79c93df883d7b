"""Run a tiny model of every language-model type on a packed row and a tree, and write the tables of docs/models.md.

python tests/hf/sweep.py --write docs/models.md
python tests/hf/sweep.py llama bamba
python tests/hf/sweep.py --unlisted a_new_type
"""

import argparse
import logging
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import sweep_pictures
import tiny
import torch
import transformers
from shrink import tiny_config
from sweep_auto import SAVINGS, describe, judge_auto, judge_backbone, other_backbones, try_every_type
from tqdm import tqdm
from transformers.models.auto import modeling_auto

import packattn
from packattn.hf.models.profile import profile_of

CAUSAL = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MASKED = sorted(modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys() - CAUSAL)
MOST_PARAMETERS = 50_000_000
# From worst to best. A crash is an error that does not come from packattn.
OUTCOMES = ("wrong", "crashed", "untested", "refused", "exact")
MARKER = "<!-- tests/hf/sweep.py writes everything below this line. -->"
CAUSES = {
    "selects": "It selects keys",
    "would carry": "Its other layers mix tokens",
    "computes attention itself": "It computes attention itself",
    "takes no position_ids": "It takes no `position_ids`",
    "encoder-decoder": "It is an encoder-decoder",
    "mask as a tensor": "It reads its mask as a tensor",
    "passed the tensor": "Its attention takes a tensor that packattn does not know",
    "did not ask": "It has no attention layer, or builds its own mask",
    "both ways": "It attends both ways",
    "attention_chunk_size": "It attends in chunks",
}


class Verdict(NamedTuple):
    packed: str
    padded: str
    tree: str
    reason: str = ""
    tree_reason: str = ""
    auto: str = "untested"
    auto_reason: str = ""


def attempt(model, inputs, real, expected):
    try:
        output = model(**inputs)[0]
        error = tiny.relative_error(torch.cat(real(output)) if callable(real) else output[real], expected)
    except Exception as failure:
        return describe(failure)
    return ("exact", "") if error < tiny.EXACT else ("wrong", f"differs by {error:.1e}")


@torch.enable_grad()
def judge_gradients(model, eager, inputs, unpack, sequences):
    """Of a loss on every logit."""

    def gradients(model, logits):
        return tiny.gradients(model, (logits * torch.linspace(-1, 2, logits.shape[1])).sum())

    try:
        # Without a mask, Moshi's eager attention sees later tokens.
        each = [tiny.alone(eager, [ids], attention_mask=torch.ones_like(ids)[None]) for ids in sequences]
        expected = gradients(eager, torch.cat(each))
    except RuntimeError as failure:
        return "untested", f"No gradient under eager attention either: {failure}"
    error = tiny.relative_error(gradients(model, torch.cat(unpack(model(**inputs)[0]))), expected)
    return ("exact", "") if error < tiny.EXACT else ("wrong", f"Its gradients differ by {error:.1e}")


def judge_tree(config, auto):
    if auto is transformers.AutoModelForCausalLM and hasattr(config, "is_decoder"):
        config.is_decoder = True
    sequences, eager = tiny.random_tree(), tiny.build(config, "eager", auto)
    pack = packattn.pack_prefixes(sequences, length=64)
    # Without a mask, Moshi's eager attention sees later tokens.
    expected = torch.cat([tiny.alone(eager, [ids], attention_mask=torch.ones_like(ids)[None]) for ids in sequences])
    try:
        model = tiny.build(config, "packattn", auto)
        outcome = attempt(model, pack.inputs, pack.unpack, expected)
        return judge_gradients(model, eager, pack.inputs, pack.unpack, sequences) if outcome[0] == "exact" else outcome
    except Exception as failure:
        return describe(failure)


def judge_loss(model, eager, documents, start):
    """`labels=input_ids` must give the mean of the documents' losses, whether or not the model shifts its labels."""
    documents = [ids for ids in documents if len(ids) > 1]
    losses = torch.stack([eager(input_ids=ids[None], labels=ids[None]).loss for ids in documents])
    batch = tiny.pack(documents, position_ids_start=start)
    loss = model(**batch | {"labels": batch["input_ids"]}).loss
    counts = torch.tensor([len(ids) for ids in documents])
    first = documents[0][None]
    unshifted = eager(input_ids=first, labels=first.index_fill(1, torch.tensor(0), -100)).loss != losses[0]
    counts = counts - int(not unshifted)
    error = tiny.relative_error(loss, (losses * counts).sum() / counts.sum())
    return ("exact", "") if error < tiny.EXACT else ("wrong", f"Its loss differs by {error:.1e}")


@torch.no_grad()
def judge(model_type):
    if model_type not in (*CAUSAL, *MASKED):
        outcome, reason = judge_backbone(model_type)
        return Verdict("untested", "untested", "untested", auto=outcome, auto_reason=reason)
    auto = transformers.AutoModelForMaskedLM if model_type in MASKED else transformers.AutoModelForCausalLM
    verdict = judge_packattn(model_type, auto)
    if verdict.packed == "untested":
        return verdict
    config = tiny_config(model_type)
    outcome, reason = judge_auto(config, auto)
    if model_type not in MASKED and getattr(config, "is_decoder", None) is False and outcome in SAVINGS:
        config.is_decoder = True
        outcome, reason = judge_auto(config, auto)
    return verdict._replace(auto=outcome, auto_reason=reason)


def judge_packattn(model_type, auto):
    documents = tiny.random_documents()
    padded = tiny.padded(documents)
    real = padded["attention_mask"] == 1
    try:
        config = tiny_config(model_type)
        with torch.device("meta"):
            size = auto.from_config(config, attn_implementation="eager").num_parameters()
        if size > MOST_PARAMETERS:
            return Verdict("untested", "untested", "untested", f"{size:,} parameters")
        eager = tiny.build(config, "eager", auto)
        expected, expected_padded = tiny.alone(eager, documents), eager(**padded)[0][real]
    except Exception as failure:
        return Verdict("untested", "untested", "untested", describe(failure)[1])
    try:
        model = tiny.build(config, "packattn", auto)
    except Exception as failure:
        outcome, reason = describe(failure)
        return Verdict(outcome, outcome, judge_tree(config, auto)[0], reason)

    def run_packed(*left_out, start=0, **inputs):
        batch = tiny.pack(documents, return_flash_attn_kwargs=True, position_ids_start=start)
        return attempt(model, tiny.without(batch, "labels", *left_out) | inputs, 0, expected)

    # The collator's default output decides. Other ways to mark the documents may be refused, but not be wrong.
    start = profile_of(eager).first_position
    default = run_packed(*tiny.OFFSETS, start=start)
    others = [run_packed(), run_packed("position_ids"), run_packed(*tiny.OFFSETS, use_cache=False)]
    segments = tiny.pack(documents, return_seq_idx=True)["seq_idx"] + 1
    others.append(run_packed("position_ids", *tiny.OFFSETS, attention_mask=segments))
    if default[0] == "exact":
        inputs = tiny.without(tiny.pack(documents, position_ids_start=start), "labels")
        others += [judge_loss(model, eager, documents, start), judge_gradients(model, eager, inputs, list, documents)]
    outcomes = [default, *(outcome for outcome in others if outcome[0] != "refused")]
    packed, reason = min(outcomes, key=lambda outcome: OUTCOMES.index(outcome[0]))
    if packed == "exact" and start:
        reason = f"Positions must start at {start}, and others are refused"
    unpacked = attempt(model, padded, real, expected_padded)
    tree, tree_reason = judge_tree(config, auto)
    if unpacked[0] == "wrong" and tiny.relative_error(expected_padded, expected) >= tiny.EXACT:
        return Verdict(packed, "untested", tree, "Padding changes its result under eager attention too", tree_reason)
    return Verdict(packed, unpacked[0], tree, unpacked[1] or reason, tree_reason)


def note(verdict):
    if verdict.packed == "untested":
        return "No tiny model of it ran on text alone, even under eager attention"
    reasons = [verdict.reason, verdict.tree_reason] if verdict.packed == "exact" else [verdict.reason]
    causes = (next((cause for words, cause in CAUSES.items() if words in text), text) for text in reasons)
    return ". ".join(filter(None, causes))


def table(title, verdicts):
    groups = defaultdict(list)
    for name, verdict in verdicts.items():
        groups[(*verdict[:3], verdict.auto, note(verdict))].append(name)

    def summary(column):
        found = [getattr(verdict, column.lower()) for verdict in verdicts.values()]
        outcomes = (*OUTCOMES[:-1], *SAVINGS) if column == "Auto" else OUTCOMES
        return f"{column}: {', '.join(f'{found.count(outcome)} {outcome}' for outcome in outcomes[::-1])}."

    rows = [
        f"| {' | '.join(key)} | {', '.join(groups[key])} |"
        for key in sorted(groups, key=lambda key: (-OUTCOMES.index(key[0]), *key[1:]))
    ]
    header = ["| Packed | Padded | Tree | Auto | Note | Model types |", "|---|---|---|---|---|---|"]
    counts = f"{len(verdicts)} types. {summary('Packed')} {summary('Tree')} {summary('Auto')}"
    return "\n".join([f"## {title}", "", counts, "", *header, *rows])


def picture_table(verdicts):
    groups = defaultdict(list)
    for name, (text, pictures, _) in verdicts.items():
        groups[text, pictures].append(name)
    rows = [f"| {' | '.join(key)} | {', '.join(names)} |" for key, names in sorted(groups.items())]
    return "\n".join(["## Models that take pictures", "", "| Text | Pictures | Model types |", "|---|---|---|", *rows])


def write(page, verdicts, with_pictures):
    tables = [
        table(title, {name: verdicts[name] for name in names})
        for title, names in (("Causal language models", CAUSAL), ("Other masked language models", MASKED))
    ]
    others = defaultdict(list)
    for name in other_backbones():
        others[verdicts[name].auto].append(name)
    rows = [f"| {outcome} | {', '.join(names)} |" for outcome, names in sorted(others.items())]
    tables.append("\n".join(["## Other text backbones", "", "| Auto | Model types |", "|---|---|", *rows]))
    tables.append(picture_table(with_pictures))
    source = f"Run on the CPU with transformers {transformers.__version__} and torch {torch.__version__.split('+')[0]}."
    page.write_text("\n\n".join([page.read_text().partition(MARKER)[0] + MARKER, source, *tables]) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", help="the default is every causal and masked language model")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="replace the tables in this page")
    parser.add_argument("--unlisted", action="store_true", help="let packattn_auto pack types that it does not list")
    args = parser.parse_args()
    if args.unlisted:
        try_every_type()
    if unknown := sorted(set(args.types) - {*transformers.CONFIG_MAPPING.keys()}):
        parser.error(f"transformers {transformers.__version__} has no model of type {', '.join(unknown)}")
    if args.write and (args.types or args.unlisted or not args.write.is_file()):
        parser.error("--write takes a page that exists, and sweeps every type")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    logging.getLogger("packattn").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    verdicts = {}
    for name in tqdm(args.types or CAUSAL + MASKED + other_backbones(), disable=None):
        verdicts[name] = verdict = judge(name)
        outcomes = "packed {:8} padded {:8} tree {:8} auto {:8}".format(*verdict[:3], verdict.auto)
        reasons = (verdict.reason or verdict.tree_reason, verdict.auto_reason)
        tqdm.write(f"{name:28} {outcomes} {' | '.join(reason[:120] for reason in reasons)}")
    with_pictures = {}
    for name in tqdm([name for name in sweep_pictures.TYPES if not args.types or name in args.types], disable=None):
        with_pictures[name] = text, pictures, reason = sweep_pictures.judge(name)
        tqdm.write(f"{name:28} text {text:8} pictures {pictures:8} {reason[:120]}")
    if args.write:
        write(args.write, verdicts, with_pictures)
    is_bad = ({"wrong", "crashed"} & {*each[:3], each.auto} or each.auto == "refused" for each in verdicts.values())
    return int(any(is_bad) or any(text in ("wrong", "crashed", "refused") for text, *_ in with_pictures.values()))


if __name__ == "__main__":
    sys.exit(main())
