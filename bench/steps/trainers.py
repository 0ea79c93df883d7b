"""Times real trainers' steps under packattn_auto beside other backends. docs/benchmarks.md describes the method."""

import argparse
import gc
import importlib.metadata
import json
import math
import pkgutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import report
from cases.workloads import LAYERS, SMOLLM2
from provenance import describe_source
from runner.measure import describe
from steps import trainer_report
from steps.trainer_data import Draw
from steps.trainer_report import AUTO, BY_HAND, Result

OPTIONS = ("cases", "backends", "vocabularies", "scale", "resume")
SETTINGS = ("dtype", "seed", "scale", "clock")
PACKAGES = ("transformers", "trl", "sentence-transformers", "lm_eval")
# For any training script as it is, with the real vocabulary.
SCRIPT_TARGET = 2
# The targets' vocabulary gives the output head about the share of the work that it has in a large model.
TARGET_VOCABULARY, SMALLEST_VOCABULARY = 8192, 16
MINILM_LAYERS, MINILM_VOCABULARY = 6, 30522
# How far a loss or a gradient's norm may lie from packattn_auto's, as a part of it.
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}
# A backend this many times slower than the fastest other one gets no more steps.
FAR_BEHIND = 1.15
# The warm-up's lengths, beside those of a timed step. A CPU has no kernels to compile.
WARM_UP = {"cpu": 1 / 8, "cuda": 1}


@dataclass(frozen=True)
class Case:
    """`step` names a trainer's maker or a contender's class. `rival` is the one to beat, where there is just one."""

    title: str
    data: str
    step: str
    target: float | None
    rival: str | None = None
    encoder: bool = False
    vocabulary: int = TARGET_VOCABULARY
    """The one for which the target holds."""


STEPS = {
    "dpo": Case("DPO", "preferences", "steps.trl_steps:dpo", 2.5),
    "grpo": Case("GRPO update", "rollouts", "steps.trl_steps:grpo", 3.5),
    "sft": Case("Padded SFT", "documents", "steps.trl_steps:sft", 2),
    "minilm": Case("MiniLM training", "sentence_pairs", "steps.embedding_steps:embedding", 3, encoder=True),
}
REAL: dict[str, Any] = {"rival": "sdpa", "vocabulary": SMOLLM2["vocab_size"]}
SAMPLING = {
    "generate": Case("generate, 2 prompts x 8", "prompts", "steps.generate_steps:Generate", 3.5, **REAL),
    "generate-one": Case("generate, 1 prompt", "one_prompt", "steps.generate_steps:GenerateOnce", 1, **REAL),
    "generate-distinct": Case("generate, 4 prompts", "four_prompts", "steps.generate_steps:GenerateOnce", 1, **REAL),
    "grpo-sampled": Case("GRPO with sampling", "prompts", "steps.trl_steps:sampled_grpo", 2.5, **REAL),
    "reranker": Case("Causal reranker", "queries", "steps.embedding_steps:Reranker", None, **REAL),
}
# These need a package that the `bench` extra lacks: torchvision, and lm-eval.
EXTRAS = {
    "dpo-pictures": Case("DPO on Qwen3-VL", "picture_preferences", "steps.picture_steps:dpo", 1.8, "sdpa"),
    "grpo-pictures": Case("GRPO update on Qwen3-VL", "picture_rollouts", "steps.picture_steps:grpo", 4, "sdpa"),
    "lm-eval": Case("lm-eval, 5-shot", "questions", "steps.harness_steps:Harness", 3, **REAL),
}
CASES = {
    **STEPS,
    **{
        f"{name}-backbone": replace(
            case, title=f"{case.title}, backbone", step="steps.trainer_steps:Backbone", target=1 / 1.05, rival=BY_HAND
        )
        for name, case in STEPS.items()
    },
    "unpadded": Case("SFT with nothing to drop", "equal_documents", "steps.trl_steps:sft", 1 / 1.03, rival="packattn"),
    "sft-grouped": Case("SFT with group_by_length", "grouped_documents", "steps.trl_steps:sft", 1 / 1.03, **REAL),
    **SAMPLING,
    **EXTRAS,
}
DEFAULT_CASES = ["dpo", "sft", "sft-grouped", "grpo-sampled", "minilm", "generate"]


def add_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    others = [name for name in CASES if name not in DEFAULT_CASES]
    text = f"the default is {', '.join(DEFAULT_CASES)}. There are also {', '.join(others)}"
    add("--cases", nargs="+", choices=CASES, metavar="NAME", help=text)
    add("--backends", nargs="+", metavar="NAME", help="values of attn_implementation to compare with (default sdpa)")
    add("--vocabularies", nargs="+", type=int, metavar="N", help="default 49152; they shrink with --layers")
    add("--scale", type=float, help="multiplies every length (default 1)")
    add("--resume", action="store_true", default=None, help="keep the results in STEM.json, and add those it lacks")


def choose_results(args: argparse.Namespace) -> list[Result]:
    """What to measure. A vocabulary shrinks with the depth, so that the head keeps its share of the work."""
    results = []
    for name in dict.fromkeys(args.cases or DEFAULT_CASES):
        case, nominal = CASES[name], args.vocabularies or [SMOLLM2["vocab_size"]]
        has_head = not case.rival and not case.encoder
        for full in dict.fromkeys(nominal if has_head else [MINILM_VOCABULARY if case.encoder else case.vocabulary]):
            depth = MINILM_LAYERS if case.encoder else LAYERS
            layers = min(args.layers, depth) if case.encoder else args.layers
            result = {"case": name, "title": case.title, "layers": layers, "full_vocabulary": full}
            result["vocabulary"] = max(round(full * layers / depth), SMALLEST_VOCABULARY)
            targets = {SMOLLM2["vocab_size"]: SCRIPT_TARGET, case.vocabulary: case.target}
            result["target"] = (targets.get(full) if has_head else case.target) if args.scale == 1 else None
            results.append(result)
    return results


def measure(result: Result, args: argparse.Namespace, folder: Path) -> Result:
    """The contenders take turns at each step. `steps` gets each one's figures, and `failed` the others' reasons."""
    from steps import trainer_steps

    case = CASES[result["case"]]
    scales = [args.scale * WARM_UP[args.device], *[args.scale] * args.rounds]
    draws = [Draw(f"{args.seed} {index}", result["vocabulary"], scale) for index, scale in enumerate(scales)]
    examples = [getattr(draw, case.data)() for draw in draws]
    job = trainer_steps.Job(args, case.encoder, result["layers"], result["vocabulary"], examples, scales, folder)
    step = pkgutil.resolve_name(case.step)
    make = step if isinstance(step, type) else partial(trainer_steps.InTrainer, make=step)
    names = list(dict.fromkeys([AUTO, *([case.rival] if case.rival else args.backends or ["sdpa"])]))
    contenders: dict[str, Any] = {}
    steps: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    failed: dict[str, str] = {}

    for index in range(len(examples)):
        for name in names[:: -1 if index % 2 else 1]:
            try:
                if index == 0:
                    contenders[name] = make(job, "packattn" if name == BY_HAND else name)
                steps[name].append(contenders[name].step(index))
            except Exception as error:
                failed[name] = describe(error)
        if AUTO in failed:
            return result | {"steps": {}, "failed": failed}
        # With dropout, only the warm-up's results can agree.
        for name in set(names) - set(failed) if index == 0 or not case.encoder else ():
            if reason := disagreement(steps[name][-1], steps[AUTO][-1], TOLERANCES[args.dtype]):
                failed[name] = reason
        rivals = {name: trainer_report.total(steps[name][1:], args.clock) for name in names[1:] if name not in failed}
        names = [AUTO, *(name for name in rivals if rivals[name] <= FAR_BEHIND * min(rivals.values()))]
        contenders = {name: contenders[name] for name in names}
    return result | {"steps": {name: each[1:] for name, each in steps.items() if name not in failed}, "failed": failed}


def disagreement(step: dict[str, float], ours: dict[str, float], tolerance: float) -> str | None:
    """GRPO's loss is near 0 by design, so losses are compared on a scale of at least 1."""
    for name in ("loss", "gradient_norm", "score", "accuracy", "tokens_checksum"):
        allowed = {"rel_tol": tolerance * (name != "tokens_checksum"), "abs_tol": tolerance * (name == "loss")}
        if name in ours and not math.isclose(step[name], ours[name], **allowed):
            return f"{trainer_report.DISAGREES}: its {name} is {step[name]:.6g}, against {ours[name]:.6g}"
    return None


def check_packages(name: str) -> None:
    try:
        pkgutil.resolve_name(CASES[name].step)
    except ModuleNotFoundError as error:
        remedy = error.name if name in EXTRAS else "'.[bench]'"
        raise SystemExit(f"--cases {name} needs {error.name}: pip install {remedy}") from error


def start(args: argparse.Namespace) -> dict[str, Any]:
    """A new record of a run, or the saved one if it is to be resumed."""
    record = report.environment(args.device) | {name: getattr(args, name) for name in SETTINGS}
    record["versions"] |= {
        name: found.version for name in PACKAGES for found in importlib.metadata.distributions(name=name)
    }
    path = Path(f"{args.out}.json")
    if not args.resume or not path.exists():
        return record | {"trainers": []}
    try:
        saved = json.loads(path.read_text(encoding="utf-8"))
        results = [result for result in saved["trainers"] if trainer_report.is_whole(result)]
    except (ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"--resume: {path} holds no results of the trainers") from error
    for name in ("hardware", "versions", *SETTINGS):
        if saved[name] != record[name]:
            raise SystemExit(f"--resume: {path} was measured with {name} {saved[name]}, and this is {record[name]}")
    if (found := describe_source(saved)) != describe_source(record):
        raise SystemExit(f"--resume: {path} was measured with {found}, and this is {describe_source(record)}")
    return record | {"trainers": results}


def run(args: argparse.Namespace) -> int:
    args.scale = 1 if args.scale is None else args.scale
    if not 0 < args.scale <= 1:
        raise SystemExit("--scale must be above 0 and at most 1")
    if min(args.vocabularies or [SMALLEST_VOCABULARY]) < SMALLEST_VOCABULARY:
        raise SystemExit(f"--vocabularies must be at least {SMALLEST_VOCABULARY}")
    if args.resume and not args.out:
        raise SystemExit("--resume needs --out")
    for name in args.cases or DEFAULT_CASES:
        check_packages(name)
    # One thread never waits, so its CPU time is the time that it would take with the core to itself.
    args.clock = "cpu_seconds" if args.device == "cpu" and torch.get_num_threads() == 1 else "seconds"
    record = start(args)
    results = record["trainers"]
    wanted = [new for new in choose_results(args) if not any(new.items() <= old.items() for old in results)]

    def save() -> None:
        if args.out:
            Path(f"{args.out}.json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
            Path(f"{args.out}.md").write_text(trainer_report.markdown(record), encoding="utf-8")

    count = len(results) + len(wanted)
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory() as folder:
        for result in (bar := tqdm(wanted, unit="case")):
            bar.set_postfix_str(f"{result['case']}, vocabulary {result['vocabulary']}")
            results.append(measure(result, args, Path(folder)))
            gc.collect()  # A trainer refers to itself, and holds gigabytes.
            save()
    if results:
        save()
        print(trainer_report.markdown(record), end="")
    return int(sum(map(trainer_report.is_whole, results)) < count)
