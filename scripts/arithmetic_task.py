"""Prints word problems that small models get partly right, as JSONL: the task of docs/studies.md.

python scripts/arithmetic_task.py [COUNT]
"""

import json
import random
import sys

NAMES = ("Ana", "Ben", "Chloe", "Dev", "Emma", "Femi")
THINGS = ("apples", "stamps", "marbles", "books", "coins")


def problem(chance: random.Random) -> dict[str, object]:
    name, things = chance.choice(NAMES), chance.choice(THINGS)
    large, small, few = chance.randint(40, 99), chance.randint(11, 39), chance.randint(3, 9)
    story, answer = chance.choice(
        [
            (f"{name} has {large} {things} and gets {small} more.", large + small),
            (f"{name} has {large} {things} and gives away {small}.", large - small),
            (f"{name} has {few} boxes with {small} {things} in each.", few * small),
        ]
    )
    return {"question": f"{story} How many {things} does {name} have now? Answer in one sentence.", "answer": answer}


def problems(count: int) -> list[dict[str, object]]:
    chance = random.Random(0)
    return [problem(chance) for _ in range(count)]


if __name__ == "__main__":
    for record in problems(int(sys.argv[1]) if len(sys.argv) > 1 else 64):
        print(json.dumps(record))
