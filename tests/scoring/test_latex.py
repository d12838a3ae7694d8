"""Math-Verify's time limit is an alarm signal, which Windows lacks."""

import signal
import sys

import cftokens


def test_the_math_scorer_sets_no_alarm_on_windows(monkeypatch):
    score = cftokens.scorer("math")
    assert score(r"\boxed{2}", {"answer": "3"}) == 0
    monkeypatch.setattr(sys, "platform", "win32")
    for name in ("alarm", "setitimer", "SIGALRM"):
        monkeypatch.delattr(signal, name)
    assert score(r"It is \boxed{\frac{1}{2}}.", {"answer": "0.5"}) == 1
