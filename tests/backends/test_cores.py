import pytest
import torch
import toys

import cftokens
from cftokens.backends import cores


@pytest.fixture
def two_threads(monkeypatch):
    for name in cores._POLICIES:
        monkeypatch.delenv(name, raising=False)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(("free", "policy", "used"), [(1, None, 1), (8, None, 2), (1, "OMP_WAIT_POLICY", 2)])
def test_a_pass_uses_only_free_cores_unless_the_user_has_a_policy(two_threads, monkeypatch, free, policy, used):
    monkeypatch.setattr(cores._meter, "free_cores", lambda: free)
    if policy:
        monkeypatch.setenv(policy, "ACTIVE")
    pair, seen = toys.tiny(), set()
    pair[0].register_forward_pre_hook(lambda *_: seen.add(torch.get_num_threads()))
    cftokens.replay(cftokens.generate("Hi", pair, max_new_tokens=3), pair)
    assert seen == {used} and torch.get_num_threads() == 2
