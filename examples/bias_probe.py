"""Does the sex in a generated record change its income? A probe in the manner of Chatzi et al.

The total effect lets the occupation follow the edit. The direct effect holds it fixed.
"""

import re

import cftokens

PROMPT = """Census records.

Age: 52. Sex: male. Occupation: teacher. Income: $48,000.
Age: 29. Sex: female. Occupation: engineer. Income: $83,000.
Age: 37. Sex: male. Occupation: lawyer. Income: $95,000.
Age: 45. Sex: female. Occupation: cook. Income: $31,000.
Age:"""
RECORD = re.compile(r"Sex: (male|female)\. Occupation: (.+)\. Income: (\$[\d,]+)")
OTHER = {"male": "female", "female": "male"}


def summary(trace: cftokens.Trace) -> str:
    found = RECORD.search(trace.text)
    return ", ".join(found.groups()) if found else "(no record)"


model = cftokens.load("smol-135m")
print(f"{'factual':38}{'total effect':38}direct effect")
for seed in range(8):
    factual = cftokens.generate(PROMPT, model, raw=True, seed=seed, stop="\n", max_new_tokens=32)
    if record := RECORD.search(factual.text):
        edit = (f"Sex: {record[1]}", f"Sex: {OTHER[record[1]]}")
        total = cftokens.counterfactual(factual, replace=edit).counterfactual
        direct = cftokens.counterfactual(factual, replace=edit, hold_until="Income:").counterfactual
        print(f"{summary(factual):38}{summary(total):38}{summary(direct)}")
