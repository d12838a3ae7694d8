"""Does `explain` find the step that trying every step finds, for a tenth of the tokens?

    python scripts/explain_study.py [TEXTS]

The texts are wrong answers of `smol` to the worked study's problems. It prints a line for each.
"""

import itertools
import random
import sys

import arithmetic_task

import cftokens


def main() -> None:
    chance, model, score, agreed = random.Random(2), cftokens.load("smol"), cftokens.scorer("number"), []
    for seed in itertools.count():
        problem = arithmetic_task.problem(chance)
        trace = cftokens.generate(problem["question"], model, seed=seed, max_new_tokens=48)
        if score(trace.text, problem):
            continue
        whole = cftokens.explain(trace, scorer="number", answer=problem["answer"], budget=10**9)
        tenth = cftokens.explain(trace, scorer="number", answer=problem["answer"], budget=whole.tokens // 10)
        tops = [found.steps[0].step if found.steps[0].effect else None for found in (whole, tenth)]
        agreed.append(tops[0] == tops[1])
        print(f"| {seed} | {whole.tokens} tokens: step {tops[0]} | {tenth.tokens} tokens: step {tops[1]} |", flush=True)
        if len(agreed) == int(sys.argv[1] if sys.argv[1:] else 20):
            print(f"The same top step in {sum(agreed)} of {len(agreed)} texts.")
            return


if __name__ == "__main__":
    main()
