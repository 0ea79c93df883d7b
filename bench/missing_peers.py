"""Says which of the strongest peers cannot be imported. It needs no packattn, so it can run before a build."""

import argparse
import importlib
import sys
from contextlib import redirect_stdout

# Each is the fastest on some workload, or is reported to be. torch brings FlashAttention-2 and FlexAttention.
MODULES = {
    "flash-3": "flash_attn_interface",
    "flash-4": "flash_attn.cute",
    "cudnn": "cudnn",
    "fla": "fla.ops.gated_delta_rule",
    "flash-qla": "flash_qla",
    "causal-conv1d": "causal_conv1d",
}


def find_missing() -> list[str]:
    missing = []
    for peer, module in MODULES.items():
        try:
            with redirect_stdout(sys.stderr):
                importlib.import_module(module)
        except ModuleNotFoundError:
            missing.append(peer)
        except Exception as error:
            missing.append(f"{peer} (its import raises {type(error).__name__})")
    return missing


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if missing := find_missing():
        print(f"MISSING PEERS: {', '.join(missing)}. Without them a speed-up may be overstated.")
    else:
        print(f"The strongest peers are all installed: {', '.join(MODULES)}.")


if __name__ == "__main__":
    main()
