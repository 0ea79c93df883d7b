"""Tiny vision-language models of any type, and batches with pictures for them."""

import inspect
import math

import torch
import transformers
from shrink import FIRST_TOKEN, tiny_config
from tiny import padded, random_documents

TOWER = {"image_size": 16, "patch_size": 2}
# In patches: frames, lines and columns. The first two have the same number, and get the same pixels.
GRIDS = ((1, 4, 8), (1, 8, 4), (1, 4, 4), (1, 4, 4), (2, 4, 4))
# Which of those each picture of a batch is. Two rows of a prompt are not neighbours.
ORDER = (0, 2, 0, 1, 3, 2, 0)
# What `tiny_config` cannot guess, by the type of the model, of its text model or of its tower.
SEES_BOTH_WAYS, PINPOINTS = {"use_bidirectional_attention": "vision"}, {"image_grid_pinpoints": [[16, 16]]}
CHANGES = {
    "aria": {"projector_patch_to_query_dict": {64: 8}, "max_value_projector_patch_to_query_dict": 8},
    "gemma3": {"mm_tokens_per_image": 16},
    "gemma4_text": SEES_BOTH_WAYS,
    "gemma4_unified_text": SEES_BOTH_WAYS,
    "gemma4_unified_vision": {"mm_embed_dim": 32, "output_proj_dims": 32, "pooling_kernel_size": 1},
    "llama4_vision_model": dict(
        intermediate_size=128, projector_input_dim=8, projector_output_dim=8, vision_output_dim=8
    ),
    **{name: PINPOINTS for name in ("llava_next", "llava_next_video", "llava_onevision")},
    **{name: {"image_token_id": 4} for name in ("minicpm_ocr", "minicpmv4_6", "minicpmv4_7")},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 2},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 2},
    "siglip_vision_model": {"projection_dim": 32},
    "vipllava": {"vision_feature_layers": [-1, -2]},
}
# These have no tower by default.
TOWER_OF = {"gemma4": "gemma4_vision", "gemma4_unified": "gemma4_unified_vision"}


def picture_config(model_type):
    tower = {"vision_config": tiny_config(TOWER_OF[model_type])} if model_type in TOWER_OF else {}
    config = tiny_config(model_type, **tower)
    for part in (config, config.get_text_config()):
        part.update(CHANGES.get(part.model_type, {}))
    shrink_tower(config.vision_config)
    return config


def shrink_tower(config):
    config.update({name: size for name, size in TOWER.items() if isinstance(getattr(config, name, None), int)})
    config.update(CHANGES.get(config.model_type, {}))
    return config


def find_tower(model):
    def takes_pixels(module):
        names = inspect.signature(module.forward).parameters
        return "input_ids" not in names and ("pixel_values" in names or "grid_thw" in names)

    return next(
        each for each in model.modules() if isinstance(each, transformers.PreTrainedModel) and takes_pixels(each)
    )


def tower_inputs(tower, order=ORDER):
    """Each way in which a tower might take these pictures. Its default backend shows which is right."""
    names, config = list(inspect.signature(tower.forward).parameters), tower.config
    grids = torch.tensor(GRIDS)[list(order)]
    weights = {name: each for name, each in tower.named_parameters() if each.dim() > 1 and "pos" not in name}
    weight = weights[min(weights, key=lambda name: "patch" not in name)]
    patch, size = weight.shape[1:], getattr(config, "patch_size", 2)

    def pixels(shape):
        def draw(kind):
            seed = torch.Generator().manual_seed(max(kind, 1))
            return torch.randn(shape(math.prod(GRIDS[kind])), generator=seed)

        return [draw(kind) for kind in order]

    if grid := next((name for name in names if name.endswith("grid_thw")), None):
        more = {"merge_sizes": 1 + (grids[:, 1] == 4)} if "merge_sizes" in names else {}
        for shape in ((patch.numel(),), patch, (3 * size * size,), (3, size, size), (4 * patch.numel(),)):
            flat = torch.cat(pixels(lambda count, shape=shape: (count, *shape)))
            yield from ({names[0]: each, grid: grids, **more} for each in (flat, flat[None]))
    elif "target_sizes" in names:
        flat = torch.cat(pixels(lambda count: (1, 3, size, size * count)), 3)
        yield {names[0]: flat, "target_sizes": torch.stack([grids[:, :2].prod(1), grids[:, 2]], 1)}
    elif "pixel_position_ids" in names:
        side = config.pooling_kernel_size
        places = [torch.cartesian_prod(*(torch.arange(each // 2 * side) for each in grid[1:])) for grid in grids]
        places = torch.nn.utils.rnn.pad_sequence([*places, torch.zeros(9 * side**2, 2).long()], True, -1)[:-1]
        yield {names[0]: torch.stack(pixels(lambda _: (places.shape[1], *patch))), "pixel_position_ids": places}
    elif "spatial_shapes" in names:
        real = (torch.arange(32) < grids[:, 1:].prod(1, keepdim=True)).int()
        flat = torch.stack(pixels(lambda _: (32, *patch)))
        yield {names[0]: flat, "pixel_attention_mask": real, "spatial_shapes": grids[:, 1:]}
    else:
        more = {"image_sizes": grids[:, 1:] * size} if "image_sizes" in names else {}
        side = config.image_size if isinstance(config.image_size, int) else config.image_size[0]
        yield {names[0]: torch.stack(pixels(lambda _: (3, side, side))), **more}


def first_that_runs(candidates, run):
    failures = []
    for candidate in candidates:
        try:
            return candidate, run(candidate)
        except Exception as failure:
            failures.append(f"{type(failure).__name__}: {failure}")
    raise ValueError(f"No inputs fit it: {failures}")


def model_pictures(model, order=ORDER):
    """The pictures as the model takes them, and how many tokens each becomes."""
    takes = inspect.signature(model.forward).parameters
    renamed = {
        "hidden_states": "pixel_values",
        "grid_thw": "image_grid_thw",
        "merge_sizes": "image_merge_sizes",
        "pixel_position_ids": "image_position_ids",
    }

    def candidates():
        if model.config.model_type == "gemma4_unified":  # It embeds each patch, and has no tower.
            places = torch.cartesian_prod(torch.arange(3), torch.arange(3)).expand(len(order), -1, -1)
            pixels = torch.randn(len(GRIDS), 9, 12, generator=torch.Generator().manual_seed(0))[list(order)]
            yield {"pixel_values": pixels, "image_position_ids": places}
        for inputs in tower_inputs(find_tower(model), order):
            inputs = {renamed.get(name, name): value for name, value in inputs.items()}
            yield inputs
            # One picture a row, or one crop and one whole a picture.
            pixels = inputs["pixel_values"]
            yield inputs | {"pixel_values": pixels[:, None]}
            if "image_sizes" in takes:
                sizes = torch.tensor([pixels.shape[-2:]] * len(order))
                yield inputs | {"pixel_values": torch.stack([pixels, pixels.flip(1)], 1), "image_sizes": sizes}

    def count(inputs):
        owner = model.base_model if hasattr(model.base_model, "get_image_features") else model
        features = owner.get_image_features(**inputs, return_dict=True).pooler_output
        if len(features) == len(order):
            return [each.shape[:-1].numel() for each in features]
        patches = torch.tensor(GRIDS)[list(order)].prod(1)
        return (patches * features.shape[:-1].numel() // patches.sum()).tolist()

    return first_that_runs(candidates(), count)


def picture_batch(model, side="right", order=ORDER, answers=True):
    """Each row has a greeting, a picture and a question. With `answers`, each then has its own."""
    config = model.config
    with torch.no_grad():
        pictures, counts = model_pictures(model, order)
    greeting, question, *endings = random_documents((3, 5, *(2 + row % 3 for row in range(len(order)))))
    mark = next(getattr(config, name) for name in ("image_token_id", "image_token_index") if hasattr(config, name))
    assert mark < FIRST_TOKEN
    opening = [each for name in ("vision_start_token_id",) if (each := getattr(config, name, None)) not in (None, mark)]
    prompts = [torch.cat([greeting, torch.tensor([*opening, *[mark] * count]), question]) for count in counts]
    batch = padded(
        [
            torch.cat([prompt, ending[: None if answers else 0]])
            for prompt, ending in zip(prompts, endings, strict=True)
        ],
        side,
    )
    batch["input_ids"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 0 if mark else 1)
    takes, kinds = inspect.signature(model.forward).parameters, (batch["input_ids"] == mark).long()
    if config.model_type == "paligemma":
        kinds = (batch["attention_mask"].cumsum(1) > torch.tensor([[len(each)] for each in prompts])).long()
        kinds *= batch["attention_mask"]
    return batch | pictures | {name: kinds for name in ("token_type_ids", "mm_token_type_ids") if name in takes}
