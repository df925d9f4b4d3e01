"""Track ids in seeded rendered scenes of two or three people who cross, leave and return."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from gazedata.faces import open_finder
from support.crossings import crossing, people_by_id


def main(scenes=50, first_seed=0):
    finder, swaps, extra_ids = open_finder(), 0, 0
    for seed in range(first_seed, first_seed + scenes):
        people = people_by_id(finder, crossing(seed))
        swapped = sum(len(own) > 1 for own in people.values())
        extra = len(people) - len(set().union(*people.values()))
        if swapped or extra:
            print(f"Scene {seed}: {dict(people)}", flush=True)
        swaps, extra_ids = swaps + swapped, extra_ids + extra
    print(f"{scenes} scenes: {swaps} ids passed to another person, and {extra_ids} ids too many.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
