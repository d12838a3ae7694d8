"""An agent that answers a question with the help of a calculator. It knows nothing of cftokens.

    cftokens record "What is 7 times 14?" --program "python examples/agent.py" -o episode.json

It reads the question from standard input, and prints its answer. The openai client finds the server through
OPENAI_BASE_URL, so the agent also runs against `cftokens serve`, or against any other such server.
"""

import json
import operator
import sys

import openai

MOST_CALLS = 4
OPERATIONS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}
CALCULATOR = {
    "type": "function",
    "function": {
        "name": "calculate",
        "description": "Add, subtract, multiply or divide two numbers.",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "number"}, "operation": {"enum": list(OPERATIONS)}, "b": {"type": "number"}},
            "required": ["a", "operation", "b"],
            "additionalProperties": False,
        },
    },
}


def calculate(arguments: str) -> str:
    """A mistake goes back to the model as text, so that it can try again."""
    try:
        given = json.loads(arguments)
        result = OPERATIONS[given["operation"]](float(given["a"]), float(given["b"]))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        return f"The calculator failed: {error}"
    return f"{result:.12g}"


def answer(question: str) -> str:
    client = openai.OpenAI()
    messages = [
        {"role": "system", "content": "Use the calculator. Then give the answer in one short sentence."},
        {"role": "user", "content": question},
    ]
    for call in range(MOST_CALLS):
        reply = client.chat.completions.create(
            model="smol",
            messages=messages,
            tools=[CALCULATOR],
            tool_choice=tool_choice(call),
            parallel_tool_calls=False,
            max_completion_tokens=80,
        )
        message = reply.choices[0].message
        if not message.tool_calls:
            break
        messages.append(message)
        for tool_call in message.tool_calls:
            result = calculate(tool_call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": tool_call.id, "content": result})
    return message.content or ""


def tool_choice(call: int) -> str:
    """A small model would rather guess, so it must use the calculator at first. In the end it must answer."""
    if call == 0:
        return "required"
    return "none" if call == MOST_CALLS - 1 else "auto"


if __name__ == "__main__":
    print(answer(sys.stdin.read().strip()))
