"""Turns a backbone's call on a padded batch into its call on one row, or gives the reason that it has none."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from packattn.compat.dynamo import mark_dynamic
from packattn.hf.auto import decide, default, equal_rows, head, split_row, tokens
from packattn.hf.auto.cache import RowCache
from packattn.hf.auto.equal_rows import EqualRows
from packattn.hf.auto.head import Head
from packattn.hf.auto.inputs import OF_EACH_TOKEN, OF_PICTURES, TokenInputs, pictures_look_alike
from packattn.hf.auto.outer_masks import OuterMasks
from packattn.hf.auto.placement import Placement, Survey, place, survey
from packattn.hf.auto.replay import recall
from packattn.hf.batch.caches import is_unused
from packattn.hf.batch.call import Call, Notes
from packattn.hf.batch.documents import count_within, token_index
from packattn.hf.batch.marks import CACHES, Batch, given_cache, text_positions
from packattn.hf.masks.split import UNSPLIT
from packattn.hf.models import families
from packattn.hf.models.layers import Layers
from packattn.hf.reason import Reason

NOTHING = Reason("it has no padding or common prefix worth dropping")
HIDDEN_STATES = Reason("its hidden states may need gradients", "Leave output_hidden_states off if nothing reads them")
IS_READ = Reason(
    "a backward has read its results at masked tokens",
    "If it should not, mask them out of the loss, and then restart or call packattn.ignore_padding(model)",
)
LABELLED = Reason("its masked tokens have labels", "If it should not learn them, set those labels to -100")
NOT_YET = Reason("no backward has shown yet that nothing reads its results at masked tokens")
NO_EVIDENCE = Reason(
    "the script may read its results at masked tokens", "If it does not, call packattn.ignore_padding(model)"
)
UNLIKE = Reason("its masked tokens may be read, and only the default backend has its own results for them")
CONTINUED = Reason("its cache may be continued from any token")
OWN_CACHE = Reason("only its own code can fill its cache, and its prompts differ")
UNMATCHED = Reason("its pictures do not match their tokens")
ALIKE = Reason("its pictures may have equal embeddings, and each needs its own gradient")
IS_PACKED, IS_SHIFTED, HAS_PADDING = Reason("packed"), Reason("shifted"), Reason("padded")


class Packing(NamedTuple):
    """What has been decided of a backbone's batch."""

    layers: Layers
    reason: Reason | None = None
    """Why it runs as given. If there is none, it has a row."""
    on_default: bool = False
    is_packed: bool = False
    """Whether some row holds several documents."""
    row: Call | None = None
    placement: Placement | None = None
    unshared: str | None = None
    padded: Reason | None = None
    """Why padding is computed that evidence would drop."""
    watched: Tensor | None = None
    """`[B, T]`: the padding whose gradient is looked at."""
    evidence: str | None = None
    """Why padding is dropped, if any is."""
    head: Head | None = None
    shifts: Tensor | None = None
    """`[B, T]`: how much later each token lies in the batch than in the row, if any does."""
    rows: EqualRows | None = None
    """If the default backend computes one row of each kind."""


def pack(call: Call, layers: Layers, needs_row: bool) -> Packing:
    """A model that is compiled or split `needs_row`, even if that saves nothing."""
    batch, config = call.batch, call.profile.config
    assert batch is not None
    given = TokenInputs(call.inputs, batch.shape)
    device, causal, is_continued = given.first.device, decide.is_causal(call, layers), call.asks_for_cache()
    learned = recall(call.model.packattn_state, layers, given.first)
    differ = decide.why_rows_differ(call, layers, learned.is_quiet)
    unshared = decide.why_no_tree(call, causal) or differ
    keeps_rows = decide.wants_hidden_states(call) and torch.is_grad_enabled()

    kinds, known = tokens.kinds_of(batch, causal, device), head.find(call, causal)
    outer = OuterMasks(batch.mask, kinds.real)
    if outer.intervals:
        kinds = kinds._replace(blind=kinds.blind & ~outer.has_key())
    evidence, padded = (None, CONTINUED) if is_continued else _evidence(call, known, learned.padding_is_read)
    window = families.window(config)
    unlike = _unlike_default(config, kinds, window)
    exact = kinds.blind & kinds.attending & ~unlike & (not differ)
    read = known.read if known is not None and known.read is not None else torch.zeros_like(kinds.real)
    if getattr(call.model, "pooler", None) is not None:
        read = read | (token_index(read) == 0)
    needed = kinds.inner | (read & kinds.attending)
    needed = tokens.with_gaps(needed & ~kinds.blind, kinds.starts, window) | needed | exact
    kept = needed if evidence and not keeps_rows else torch.ones_like(needed)
    own = tokens.own_positions(call, batch, device)
    positions = tokens.equivalent_positions(call, own, kinds, share=not unshared)

    # Everything that depends on the data goes to the host together.
    obstacles = _obstacles(call, batch, kinds, own)
    obstacles[UNLIKE] = (unlike & (read | (not evidence) | keeps_rows)).any()
    if given.layers:
        obstacles[UNMATCHED] = given.misses_pictures()
    flags = {HAS_PADDING: ~needed.all(), IS_PACKED: kinds.starts.any(), IS_SHIFTED: (own != positions).any()}
    if known is not None and known.read is not None and not call.chain()[-1].profile.one_result_a_row:
        flags[LABELLED] = (known.read & kinds.attending & ~kinds.inner & ~kinds.blind).any()
    if (alike := pictures_look_alike(call)) is not None:
        flags[ALIKE] = alike
    seeing, joined, reaches = kept & ~kinds.blind, torch.zeros_like(kept), []
    if outer.intervals:
        obstacles[Reason("its mask is not one interval for each token")] = outer.has_gaps(seeing)
        joined, reaches = outer.joined(seeing), outer.reaches(seeing)
    by_token = positions.movedim(0, 2) if positions.dim() == 3 else positions
    prints = None if differ or keeps_rows else given.fingerprints(by_token, kinds.real, *reaches)
    found, true = survey(Survey(kept, kinds.real, kinds.starts, kinds.blind, joined, prints), obstacles | flags)

    padded = (padded if HAS_PADDING in true else None) or (LABELLED if LABELLED in true else None)
    watched = ~needed if padded in (NOT_YET, NO_EVIDENCE) else None
    is_packed, reason = IS_PACKED in true, next((reason for reason in obstacles if reason in true), None)
    if is_continued and (is_packed or not tokens.fills_cache(call) or decide.slices_queries(call)):
        reason = decide.CACHE if is_packed else reason or OWN_CACHE
    if reason is not None:
        may_repeat = is_continued and not is_packed and not true & {ALIKE, UNMATCHED}
        rows = _equal_rows(call, found, device) if may_repeat else None
        return Packing(layers, reason, not is_packed, is_packed, watched=watched, rows=rows)
    if keeps_rows:
        return Packing(layers, HIDDEN_STATES, is_continued, is_packed, watched=watched)
    unshared = unshared or (ALIKE.cause if ALIKE in true else None)
    placement = place(found, not unshared, device)
    if len(placement.sources) == kept.numel() and (is_continued or not needs_row):
        return Packing(layers, padded or NOTHING, is_continued, is_packed, watched=watched)
    if placement.dropped is not None:
        watched = placement.dropped
    masks = outer.moved(seeing, placement) if found.joined.any() else None
    row = _row(call, placement, given, positions, masks)
    if (group := call.model.packattn_state.group) is not None:
        if masks is not None or families.key_budget(config) is not None:
            raise ValueError(f"packattn: {call.profile.name} selects keys or sees pictures both ways, {UNSPLIT}")
        row = split_row.split(row, group)
    evidence = evidence if placement.dropped is not None else None
    shifts = own - positions if IS_SHIFTED in true else None
    return Packing(layers, None, False, is_packed, row, placement, unshared, padded, watched, evidence, known, shifts)


def _equal_rows(call: Call, found: Survey, device: torch.device) -> EqualRows | None:
    cache = given_cache(call.given)
    # A static cache must keep its tensors, and so its number of rows.
    can_grow = cache is None or (type(cache) is DynamicCache and is_unused(cache))
    if found.fingerprints is None or not can_grow or decide.wants_hidden_states(call):
        return None
    return equal_rows.find(found.fingerprints.view(found.kept.shape), device)


def _evidence(call: Call, known: Head | None, is_read: bool | None) -> tuple[str | None, Reason | None]:
    """Why nothing reads the padding, or why something may."""
    if is_read:
        return None, IS_READ
    if known is not None and known.read is not None and not decide.wants_hidden_states(call):
        return "the model's own head does not read them", None
    if is_read is False:
        return "an earlier backward did not read them, or ignore_padding said so", None
    return None, NOT_YET if torch.is_grad_enabled() and call.model.training else NO_EVIDENCE


def _unlike_default(config: Any, kinds: tokens.Kinds, window: int | None) -> Tensor:
    """The masked tokens to which the default backend may give another result than packattn does."""
    is_eager = type(config) in default.EAGER
    # Eager attention gives a token with no key the mean of its row's values. An indexer has ways of its own.
    if families.key_budget(config) is not None or (is_eager and window is not None and window < kinds.real.shape[1]):
        return ~kinds.real & kinds.attending
    return kinds.blind & kinds.attending & is_eager


def _obstacles(call: Call, batch: Batch, kinds: tokens.Kinds, positions: Tensor) -> dict[Reason, Tensor]:
    """What in the data would make one row differ from the default backend."""
    config, real, inputs = call.profile.config, kinds.real, call.inputs
    found = {Reason("it has no real token"): ~real.any()}
    for kind, limit in families.rope_limits(config):
        found[Reason(f"its {kind} rotary embedding follows the length of its rows")] = (positions >= limit).any()
    if (budget := families.key_budget(config)) is not None and batch.shape[1] > budget:
        found[Reason(f"it selects {budget} keys of a longer text")] = (count_within(kinds.starts, real) >= budget).any()
    if families.left_padding_counts(config, batch.shape[1]):
        found[Reason("its left padding changes its real tokens")] = (kinds.blind & kinds.attending).any()
    if getattr(config, "prefix_lm", False) and isinstance(types := inputs.get("token_type_ids"), Tensor):
        found[Reason("its token_type_ids shape its mask")] = types.any()
    counts = None if batch.positions is None else text_positions(batch.positions)
    if counts is not None and batch.mask is None:
        # Without a mask, transformers starts a document wherever positions do not rise by one.
        found[Reason("its positions skip or repeat")] = (counts.diff() != 1).any() & ~kinds.starts.any()
    return found


def _row(call: Call, placement: Placement, given: TokenInputs, positions: Tensor, masks: Any) -> Call:
    """The padded call has made the refusals, and the row's documents are known."""
    tree, size, is_planned = placement.tree, len(placement.sources), masks is not None
    # A tree travels in the batch. A hybrid's own code needs the mask too, to zero the masked tokens.
    if masks is None and (tree is None or families.is_hybrid(call.profile.config)):
        masks = placement.real
    if masks is None and call.profile.config.model_type in families.NEED_MASK:
        masks = torch.ones_like(placement.starts)
    inputs = {name: value for name, value in given.take(placement.sources[None]).items() if name not in CACHES}
    if decide.slices_queries(call):
        inputs["logits_to_keep"] = 0
    inputs["position_ids"] = positions.flatten(-2).index_select(-1, placement.sources).unsqueeze(-2)
    inputs |= {"attention_mask": masks, "return_dict": True}
    if tokens.fills_cache(call):
        name = next(name for name in CACHES if name in call.signature.declared)
        inputs |= {name: RowCache(call.profile.config), "use_cache": True}
    elif "use_cache" in call.signature.declared or "use_cache" in inputs:
        inputs["use_cache"] = False
    real = placement.real if tree is None or placement.has_holes else None
    form: Any = "rows" if tree is None else "tree"
    batch = Batch((1, size), masks, inputs["position_ids"], real, starts=placement.starts, form=form, tree=tree)
    sizes = [(inputs.get(name), 1) for name in (*OF_EACH_TOKEN, "attention_mask")]
    sizes += [(layer, 0) for layer in inputs.get(OF_PICTURES) or ()]
    sizes += [(inputs["position_ids"], -1), (placement.starts, 1), (real, 1)]
    if tree is not None:
        sizes += [(tree.cu_seqlens, 0), (tree.parents, 0), (tree.positions, 1)]
    # One graph then serves every length, from the first batch on.
    for tensor, dim in sizes:
        mark_dynamic(tensor, dim)
    notes = Notes(applied=placement.starts if is_planned else None)
    return Call(call.model, call.profile, call.signature, inputs, inputs, batch, None, False, notes)
