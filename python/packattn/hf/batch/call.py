"""The record of one call of a wrapped `forward`, and how it lies within the calls around it."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache

from packattn.hf.batch.marks import CACHES, MARKS, Batch, given_cache, read_batch
from packattn.hf.models.families import has_plain_cache
from packattn.hf.models.profile import Profile
from packattn.hf.models.signature import Signature


class Notes:
    """What only running a call can show. Nothing else of a call changes."""

    def __init__(self, applied: Tensor | None = None) -> None:
        self.applied = applied
        """The starts at which a mask has been cut, here or in a model within."""
        self.checked = False
        """Whether a model within has made the backbone's refusals."""
        self.counted = False
        """Whether a model within has recorded its savings."""
        self.batch: Batch | None = None
        """The batch with the marks that a forward of the user's has made by itself, if it has."""
        self.alike: list[Tensor] = []
        """For each tower within that learns: whether it gave two distinct pictures the same result."""
        self.shares_embeddings = False
        """Whether a backbone within has merged tokens whose embeddings this model made."""
        self.hooks: list[RemovableHandle] = []
        """They are removed when the call ends."""


class Call(NamedTuple):
    model: Any
    profile: Profile
    signature: Signature
    given: dict[str, Any]
    """The caller's arguments, by name."""
    inputs: dict[str, Any]
    """The arguments that the forward gets."""
    batch: Batch | None
    """None if the inputs hold no tokens."""
    within: "Call | None"
    """The call around this one, if it has the same tokens."""
    on_default: bool
    """Whether `packattn_auto` has left it to the model's default backend."""
    notes: Notes

    def with_inputs(self, inputs: dict[str, Any], batch: Batch | None, on_default: bool = False) -> "Call":
        # After a graph break a call outlives its graph, and Dynamo cannot rebuild one that `_replace` has made.
        parts = self.model, self.profile, self.signature, self.given
        return Call(*parts, inputs, batch, self.within, on_default, self.notes)

    def chain(self) -> list["Call"]:
        """This call, and each around it on the same tokens, outwards."""
        return [self] if self.within is None else [self, *self.within.chain()]

    def outermost(self) -> "Call":
        """The last of the chain that is reached through transformers' own forwards alone."""
        return self.within.outermost() if self.within is not None and self.within.signature.shipped else self

    def runs_layers(self) -> bool:
        """Whether this is transformers' own forward of a backbone."""
        return self.batch is not None and self.signature.shipped and self.profile.is_backbone

    def asks_for_cache(self) -> bool:
        """An outer model of transformers' own may turn the default into `use_cache=True`, or an empty cache."""
        cache, outermost = given_cache(self.given), self.outermost().given
        if given_cache(outermost) is not None or outermost.get("use_cache"):
            return True
        can_fill = self.profile.is_auto and has_plain_cache(self.profile.text_config) and type(cache) is DynamicCache
        return cache is not None and not can_fill

    def has_labels(self) -> bool:
        return self.chain()[-1].given.get("labels") is not None

    def may_use_cache(self) -> bool:
        """Whether the script has used the cache of such a call before, though it did not ask for one."""
        return self.model.packattn_state.cache_is_read and self.fills_cache_by_default() and not self.has_labels()

    def fills_cache_by_default(self) -> bool:
        config = self.profile.config
        wanted = self.given.get("use_cache") is not False and getattr(config, "use_cache", False)
        # BERT has one only as a decoder. GPT-NeoX has one always, though its configuration says that it is none.
        is_decoder = getattr(config, "is_decoder", True) or not self.model.packattn_may_see_ahead
        has_one = is_decoder and any(name in self.signature.declared for name in CACHES)
        return wanted and has_one and not self.profile.is_checkpointing

    def covers(self, config: Any, rows: int, tokens: int) -> bool:
        """Whether a mask is for this call's tokens, and not for a vision tower's, say."""
        if self.batch is None or not isinstance(config, (type(self.profile.config), type(self.profile.text_config))):
            return False
        # The compiler would take a number from outside its graph for a constant, and a tensor's size it does not.
        shape = self.batch.shape if self.batch.starts is None else self.batch.starts.shape
        return rows == shape[0] and tokens == shape[1]


def has_tokens_of(outer: Call, model: Any, inputs: dict[str, Any], shape: tuple[int, int]) -> bool:
    """A forward, or a hook within it, may run a model on anything of the same shape."""
    if outer.batch is None or outer.batch.shape != shape:
        return False
    mask, ids = inputs.get("attention_mask"), inputs.get("input_ids")
    has_its_mask = _is_same(mask, outer.inputs.get("attention_mask"))
    has_other_ids = ids is not None and not _is_same(ids, outer.inputs.get("input_ids"))
    if not outer.signature.shipped:
        return has_its_mask and (mask is not None or not has_other_ids)
    # transformers' own models hand their tokens to their parts, though they may reshape the ids or build the mask.
    is_part = model.config is outer.profile.config or model.config is outer.profile.text_config
    is_part = is_part or any(child is model for child in outer.model.children())
    return is_part and outer.profile.has_parts and (not has_other_ids or (has_its_mask and mask is not None))


def read_within(within: Call | None, profile: Profile, inputs: dict[str, Any], tokens: Tensor) -> Batch:
    """Read the batch, or take the outer call's reading if these are its marks, or its own work on the default's."""
    shape, outer = (tokens.shape[0], tokens.shape[1]), None if within is None else within.batch
    if within is not None and outer is not None:
        is_same = all(inputs.get(name) is within.inputs.get(name) for name in MARKS)
        if is_same and within.profile.first_position == profile.first_position:
            return outer
        if within.on_default and within.signature.shipped:
            return outer
    batch = read_batch(inputs, shape, tokens.device, profile.first_position, strict=not profile.is_auto)
    return batch.within(outer) if outer is not None and batch.form == outer.form == "rows" else batch


def _is_same(one: Any, other: Any) -> bool:
    """The same object, or the copy that accelerate has made of it on another device."""
    if isinstance(one, Tensor) and isinstance(other, Tensor) and one.device != other.device:
        return one.shape == other.shape
    return one is other
