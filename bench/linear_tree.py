"""Model the gated delta rule on a prompt of 1,024 tokens with 8 completions of 128, as a tree and as its rows apart.

    python bench/linear_tree.py [H100 | A100]

The times are the simulator's clock's, forward plus backward, for a Qwen3.5 layer on an eighth of the card.
"""

import argparse
import sys
from dataclasses import replace

import torch

import packattn
from cases import linear
from modelled.share import CARDS, Share, enter_simulator, require_simulator

PROMPT, COMPLETION, COMPLETIONS = 1024, 128, 8
PARTS = 8


def milliseconds(share: Share, lengths: tuple[int, ...], parents: list[int] | None = None) -> float:
    from modelled.clock import run_once, seconds

    shape = replace(linear.STANDARD_SHAPES["cuda"][0], tokens=sum(lengths))
    whole = linear.LinearCase("", "", shape, lengths, None)
    inputs, offsets = linear.random_inputs(linear.adopt(share.of(whole)).shape), whole.offsets.cuda()
    tree = None if parents is None else torch.tensor(parents, device="cuda")
    call = run_once(
        lambda q, k, v, log_decay, beta: packattn.varlen_linear_attention(
            q, k, v, log_decay, offsets, beta, None, tree
        ),
        inputs,
    )
    return 1e3 * share.scale * seconds(call.forward + call.backward)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", nargs="?", default="H100", type=str.upper, choices=CARDS)
    share = Share(parser.parse_args().card, PARTS)
    try:
        require_simulator()
    except ValueError as error:
        parser.error(str(error))
    enter_simulator(share, sys.argv)
    torch.autograd.set_multithreading_enabled(False)
    tree = milliseconds(share, (PROMPT, *[COMPLETION] * COMPLETIONS), [-1] + [0] * COMPLETIONS)
    apart = milliseconds(share, (PROMPT + COMPLETION,) * COMPLETIONS)
    print(f"Modelled as an {share.card}: {tree:.3f} ms as a tree, {apart:.3f} ms apart, a ratio of {tree / apart:.2f}")


if __name__ == "__main__":
    main()
