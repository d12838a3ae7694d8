"""What the user is told when a program and its server did not get on."""

from cftokens.base.errors import warn
from cftokens.records.episode import Episode


def no_call_message(episode: Episode) -> str:
    if episode.refusals:
        return f"Every request of the program was refused. The first got this: {episode.refusals[0]}"
    ending = f", and {episode.failure}" if episode.failure else ""
    return (
        f"The program made no call to the model{ending}. It has to call the address in the environment variable"
        " OPENAI_BASE_URL or ANTHROPIC_BASE_URL, as their clients do when they are given no base_url."
        f"{last_errors(episode.stderr)}"
    )


def failure_message(failure: str, stderr: str) -> str:
    return f"The program {failure}.{last_errors(stderr)}"


def unanswered_messages(episode: Episode) -> list[str]:
    """For the requests to which the program got no reply."""
    messages = [f"A request of the program was refused: {refusal}" for refusal in episode.refusals]
    if episode.abandoned:
        messages.append(
            f"The program did not wait for the reply to call {episode.abandoned[0]}, so what it did depends on the"
            " model's speed. If its client has a timeout, raise that."
        )
    return messages


def warn_of_unanswered(episode: Episode) -> None:
    for message in unanswered_messages(episode):
        warn(message)


def last_errors(stderr: str) -> str:
    """To follow a sentence."""
    if not stderr:
        return ""
    return " Its standard error ends:\n" + "\n".join(f"  {line}" for line in stderr.splitlines())
