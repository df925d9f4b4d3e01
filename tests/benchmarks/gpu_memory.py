"""Each default recipe's peak GPU memory, estimated from fake tensors. It needs no GPU."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.fake_cuda import recipes, step_peaks_bytes

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=224)
    size_px = parser.parse_args().size
    print("| Model | Batch | Training in bfloat16 | Training in float32 | Validation |")
    print("|---|---:|---:|---:|---:|")
    for name, (config, recipe) in recipes(0).items():
        bfloat16, _ = step_peaks_bytes(config, recipe, size_px)
        float32, validation = step_peaks_bytes(config, recipe, size_px, bfloat16=False)
        gib = " | ".join(f"{peak / 2**30:.1f}" for peak in (bfloat16, float32, validation))
        print(f"| {name} | {recipe.batch_size} | {gib} |", flush=True)
