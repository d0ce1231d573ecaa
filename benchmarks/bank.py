"""Building a CLIP bank, from prompts to Δ, against `encode_text` without its padding. Loading is untimed."""

from collections.abc import Callable, Iterator
from typing import Any

import open_clip
import torch
from timm.data import ImageNetInfo
from torch import Tensor

from benchmarks.harness import OURS, Row, arguments, report, side_by_side
from tdma_scale.text.build import build_tensors
from tdma_scale.text.encoder_name import parse_encoder
from tdma_scale.text.load_encoder import load_encoder
from tdma_scale.text.prompts import Prompts, check_prompts
from tdma_scale.text.word_sets import ATTRIBUTE_SETS, TEMPLATE_SETS

TOLERANCE = 1e-4  # a Δ's elements are about 0.2


def encode_without_padding(model: Any, tokens: Tensor) -> Any:
    """What a user who knows that the tower is causal would write in place of `encode_text`."""
    ends = tokens.argmax(1)
    length = int(ends.max()) + 1
    inputs = model.token_embedding(tokens[:, :length]) + model.positional_embedding[:length]
    states = model.transformer(inputs, attn_mask=model.attn_mask[:length, :length])
    return model.ln_final(states[torch.arange(len(tokens)), ends]) @ model.text_projection


@torch.inference_mode()
def peer_deltas(prompts: Prompts, encode: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
    batch_size = 32 if device.type == "cpu" else 1024

    def embed(forms: list[str]) -> Tensor:
        batches = open_clip.tokenize(prompts.fill(forms)).to(device).split(batch_size)
        shape = len(prompts.class_texts), len(prompts.templates), -1
        return torch.cat([encode(batch) for batch in batches]).unflatten(0, shape)

    varied = embed([prompts.variant_form(variant) for variant in range(prompts.variants)])
    return (varied - embed(list(prompts.templates))).flatten(1, 2).cpu()


def rows(shapes: list[tuple[int, int, int]], device: torch.device, repeats: int) -> Iterator[Row]:
    encoder = load_encoder(parse_encoder("clip"), device)
    model = open_clip.create_model("ViT-B-32-quickgelu", pretrained="openai", device=device).eval()
    names = ImageNetInfo().label_descriptions()
    builders: dict[str, Callable[[Prompts], Tensor]] = {
        OURS: lambda prompts: build_tensors(prompts, encoder)["deltas"],
        "encode_text without padding": lambda prompts: peer_deltas(
            prompts, lambda tokens: encode_without_padding(model, tokens), device
        ),
        "encode_text as it comes": lambda prompts: peer_deltas(prompts, model.encode_text, device),
    }
    for build in builders.values():  # warm up on a small bank, since the peer takes long on a real one
        build(check_prompts(names[:1], ["{}"], ["red"]))
    for classes, templates, attributes in shapes:
        prompts = check_prompts(
            names[:: len(names) // classes][:classes],
            TEMPLATE_SETS["full"][:templates],
            ATTRIBUTE_SETS["full"][:attributes],
        )
        yield compare(builders, prompts, repeats)


def compare(builders: dict[str, Callable[[Prompts], Tensor]], prompts: Prompts, repeats: int) -> Row:
    built: dict[str, Tensor] = {}

    def keeping(name: str) -> Callable[[], None]:
        return lambda: built.update({name: builders[name](prompts)})

    seconds = side_by_side({name: keeping(name) for name in builders}, repeats=repeats, warmup=0)
    difference = max((deltas - built[OURS]).abs().max().item() for deltas in built.values())
    if not difference < TOLERANCE:
        raise SystemExit(f"The banks differ by {difference:.2g}.")
    shape = len(prompts.class_texts), len(prompts.templates), len(prompts.attributes)
    work = "CLIP bank, {} ImageNet classes × {} templates × {} attributes".format(*shape)
    return Row(work, seconds, {"largest difference in Δ": difference})


def main() -> None:
    options = arguments(__doc__).parse_args()
    if options.quick:
        shapes = [(3, 1, 3)]
    elif options.device.type == "cpu":
        shapes = [(2, 2, 12), (50, 1, 4)]
    else:
        shapes = [(10, 4, 24), (100, 4, 24)]
    report(rows(shapes, options.device, repeats=1 if options.quick else 3), options)


if __name__ == "__main__":
    main()
