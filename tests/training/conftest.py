import pytest
import torch
from safetensors.torch import load_file

from tiwizi.training.core.callbacks import TimeLimitCallback


@pytest.fixture
def have_equal_weights():
    def compare(one, other):
        weights, other_weights = (load_file(directory / "model.safetensors") for directory in (one, other))
        return all(torch.equal(weights[name], other_weights[name]) for name in weights)

    return compare


@pytest.fixture
def expire_time_limit(monkeypatch):
    """Make the time limit, if the recipe has one, fall at a chosen step."""
    original = TimeLimitCallback.on_step_end

    def expire_at(step):
        def on_step_end(self, args, state, control, **context):
            if state.global_step == step and self.deadline < float("inf"):
                self.deadline = 0
            original(self, args, state, control, **context)

        monkeypatch.setattr(TimeLimitCallback, "on_step_end", on_step_end)

    return expire_at
