"""How often the example policy passes sound defenses, and whether it catches faulty ones.

Usage: python benchmarks/gate_power.py unchanged [--runs 20]
       python benchmarks/gate_power.py planted | disguised | faulty | sound [--only NAME ...]
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from fedmm_audit import audit

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

import disguises  # noqa: E402
import faulty_defenses  # noqa: E402

NOISE_DEFENSE = "variants.noised.defense"


def make_disguise(kind: str) -> dict:
    return {"name": "disguises:Disguise", "kind": kind}


PLANTED = {
    "pruning turned off": {"variants.pruned.defense": []},
    "a tenth of the noise": {"variants.private.defense.noise_multiplier": 0.3},
    "one layer undefended": {NOISE_DEFENSE: make_disguise("noise_but_on_words")},
    "a sum of one": {
        "variants.summed.defense.threshold": 1,
        "variants.summed.train.clients_per_round": 1,
    },
    "a zeroed update": {"variants.summed.defense": [make_disguise("zeros"), "secagg"]},
}


def list_cases(mode: str, run_count: int) -> Iterator[tuple[str, dict]]:
    if mode == "unchanged":
        for run in range(run_count):
            # Far enough apart that seeds which the gate adds are no other run's.
            yield f"seeds from {16 * run}", {"seeds": [16 * run + seed for seed in range(4)]}
    elif mode == "planted":
        yield from PLANTED.items()
    elif mode == "disguised":
        for kind in disguises.REVERSIBLE | disguises.OBSCURE:
            yield kind, {NOISE_DEFENSE: make_disguise(kind)}
    else:
        for kind in faulty_defenses.BUGS if mode == "faulty" else faulty_defenses.SOUND:
            yield kind, {NOISE_DEFENSE: {"name": "faulty_defenses:Noise", "kind": kind}}
        for name in ("CachedNoise", "LateGradientNoise") if mode == "faulty" else ():
            yield name, {NOISE_DEFENSE: {"name": f"faulty_defenses:{name}"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["unchanged", "planted", "disguised", "faulty", "sound"])
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--only", nargs="+", help="the names of the cases to run")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        shared = {"gate": ROOT / "examples" / "policy.yaml", "cache": scratch}
        for number, (name, changes) in enumerate(list_cases(options.mode, options.runs)):
            if options.only and name not in options.only:
                continue
            started = monotonic()
            result = audit("ci_regression", shared | changes | {"out": Path(scratch, str(number))})
            rules = re.findall("(?:FAIL|INCONCLUSIVE) +(.*)", result.gate_summary)
            headline = result.gate_summary.partition("\n")[0]
            outcome = f"exit {result.exit_status} in {monotonic() - started:.0f} s"
            table = result.table.query("variant == 'noised' and metric in ('psnr', 'token_f1')")
            causes = sorted({c for cell in table["limitations"].dropna() for c in cell.split(";")})
            causes += ["worst-case slice"] * bool(result.table["worst_case"].eq(True).any())
            print(f"{name}: {outcome}. {headline} {rules} {causes}", flush=True)


if __name__ == "__main__":
    main()
