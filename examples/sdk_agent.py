"""An agent with a calculator, written with the OpenAI Agents SDK. It knows nothing of cftokens.

    cftokens record "What is 7 times 14?" --program "python examples/sdk_agent.py" -o episode.json

It reads the question from standard input, and prints its answer.
"""

import operator
import sys
from typing import Literal

from agents import Agent, ModelSettings, Runner, function_tool

OPERATIONS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}


@function_tool
def calculate(a: float, operation: Literal["add", "subtract", "multiply", "divide"], b: float) -> str:
    """Add, subtract, multiply or divide two numbers."""
    return f"{OPERATIONS[operation](a, b):.12g}"


agent = Agent(
    name="Calculator",
    instructions="Use the calculator. Then give the answer in one short sentence.",
    tools=[calculate],
    # A small model would rather guess, so its first reply must be a call.
    model_settings=ModelSettings(tool_choice="required", parallel_tool_calls=False, max_tokens=80),
)

if __name__ == "__main__":
    print(Runner.run_sync(agent, sys.stdin.read().strip(), max_turns=4).final_output)
