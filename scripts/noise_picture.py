"""Draws the tutorial's picture of shared noise, and prints the figures that go with it.

python scripts/noise_picture.py [docs/images/noise.svg]
"""

import math
import sys
from pathlib import Path

TOKENS = ("blue", "grey", "red")
#: Each model's probabilities for those tokens.
MODELS = {"Model A": (0.6, 0.3, 0.1), "Model B": (0.5, 0.4, 0.1)}
#: Two draws of the noise, chosen for the picture, each under its heading.
DRAWS = {
    "With one seed, both models say “grey”": (0.4, 1.6, 0.8),
    "With another, the race is close and they part": (0.6, 1.1, 1.0),
}

WIDTH = 520
DRAW_HEIGHT = 170
PANEL_WIDTH = 250
ROW_HEIGHT = 32
PIXELS_A_UNIT = 50
LEFTMOST = -2.5  # the score at a panel's left edge

# The picture has its own background, so it can be read on a page of either colour.
STYLE = """
svg { --paper: #ffffff; --ink: #1f2328; --faint: #d0d7de; --noise: #0b62c4 }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --faint: #3d444d; --noise: #6cb6ff }
}
rect { fill: var(--paper) }
text { font: 16px system-ui, sans-serif; fill: var(--ink) }
circle { fill: var(--ink) }
.strong { font-weight: 700 }
.track { stroke: var(--faint) }
.best { stroke: var(--ink); stroke-dasharray: 3 3 }
.noise { stroke: var(--noise); fill: var(--noise); stroke-width: 3 }
"""
DESCRIPTION = (
    "Two models choose among three tokens. Each token starts at its log-probability and is pushed to the right by its"
    " noise, which is the same for both models. The token that gets furthest wins."
)


def text(x: float, y: float, words: str, is_strong: bool = False) -> str:
    style = ' class="strong"' if is_strong else ""
    return f'<text x="{x:.0f}" y="{y + 5:.0f}"{style}>{words}</text>'


def line(style: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path class="{style}" d="M{x1:.0f} {y1:.0f}L{x2:.0f} {y2:.0f}"/>'


def dot(x: float, y: float) -> str:
    return f'<circle cx="{x:.0f}" cy="{y:.0f}" r="5"/>'


def arrow(start: float, end: float, y: float) -> str:
    head = f'<path class="noise" style="stroke: none" d="M{end:.0f} {y:.0f}l-10 -6v12z"/>'
    return line("noise", start, y, end - 8, y) + head


def panel(left: float, top: float, model: str, noise: tuple[float, ...]) -> list[str]:
    """One model's race under one draw of the noise."""

    def x_of(score: float) -> float:
        return left + 45 + (score - LEFTMOST) * PIXELS_A_UNIT

    logprobs = [math.log(chance) for chance in MODELS[model]]
    scores = [logprob + luck for logprob, luck in zip(logprobs, noise, strict=True)]
    best = max(scores)
    parts = [text(left, top, f"{model} picks “{TOKENS[scores.index(best)]}”")]
    for row, (token, logprob, score) in enumerate(zip(TOKENS, logprobs, scores, strict=True), 1):
        y = top + row * ROW_HEIGHT
        parts.append(text(left, y, token, is_strong=score == best))
        parts.append(line("track", x_of(LEFTMOST), y, left + PANEL_WIDTH - 25, y))
        parts.append(arrow(x_of(logprob), x_of(score), y))
        parts.append(dot(x_of(logprob), y))
    parts.append(line("best", x_of(best), top + 18, x_of(best), top + 3 * ROW_HEIGHT + 12))
    return parts


def picture() -> str:
    height = 80 + len(DRAWS) * DRAW_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {height}" role="img">',
        f"<title>{DESCRIPTION}</title>",
        f"<style>{STYLE}</style>",
        f'<rect width="{WIDTH}" height="{height}" rx="8"/>',
        dot(32, 24),
        text(60, 24, "log-probability, which depends on the model"),
        arrow(16, 48, 50),
        text(60, 50, "noise, which depends only on the seed"),
    ]
    for number, (heading, noise) in enumerate(DRAWS.items()):
        top = 96 + number * DRAW_HEIGHT
        parts.append(text(16, top, heading, is_strong=True))
        for column, model in enumerate(MODELS):
            parts += panel(16 + column * PANEL_WIDTH, top + 28, model, noise)
    return "\n".join([*parts, "</svg>\n"])


def chances_of_parting() -> tuple[float, float]:
    """How often the two models pick different tokens: with separate noise, and with shared noise."""
    pairs = list(zip(*MODELS.values(), strict=True))
    agree_separately = sum(p * q for p, q in pairs)
    agree_shared = 0.0
    for p_winner, q_winner in pairs:
        agree_shared += 1 / sum(max(p / p_winner, q / q_winner) for p, q in pairs)
    return 1 - agree_separately, 1 - agree_shared


if __name__ == "__main__":
    path = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[1] / "docs/images/noise.svg")
    path.write_text(picture(), encoding="utf-8")
    separate, shared = chances_of_parting()
    print(f"The models part {separate:.0%} of the time with separate noise, and {shared:.0%} with shared noise.")
