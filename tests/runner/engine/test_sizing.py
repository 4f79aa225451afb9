"""How memory is divided among a model's groups of layers, at the shapes of real models."""

from types import SimpleNamespace

import pytest

from paddlewheel.models.model import CacheGroups
from paddlewheel.ops import SetupError
from paddlewheel.runner.engine.scheduler import Budget
from paddlewheel.runner.engine.sizing import block_pool, estimated_room, fit_to_states, step_capacity
from paddlewheel.runner.settings.engine import CacheSettings

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SMALL_HYBRID = CacheGroups(12 * KIB, recurrent=19 * MIB)
LARGE_HYBRID = CacheGroups(64 * KIB, recurrent=150 * MIB)
WINDOWED = CacheGroups(80 * KIB, 416 * KIB, 1024)
ALL_WINDOWED = CacheGroups(0, 128 * KIB, 4096)


def sized(groups, free, length=8192, drafts=(), **cache):
    """The batch and the pool."""
    model = SimpleNamespace(cache_groups=groups, encoder=None, vocab_size=248_320, max_length=length)
    room = estimated_room(step_capacity(asked := Budget(32, 512, 256), model, 16, model.vocab_size), model, free)
    budget = fit_to_states(asked, [groups, *drafts], room)
    capacity = step_capacity(budget, model, 16, model.vocab_size)
    return budget.sequences, block_pool(CacheSettings(**cache), capacity, model, [groups, *drafts], room, on_host=True)


@pytest.mark.parametrize("groups", [SMALL_HYBRID, LARGE_HYBRID, WINDOWED, ALL_WINDOWED])
@pytest.mark.parametrize("free", [2 * GIB, 7 * GIB, 60 * GIB])
def test_all_groups_fit_the_memory_together_and_each_sequence_has_a_slot(groups, free):
    batch, pool = sized(groups, free)
    window_blocks, slots = pool.group_sizes
    assert 16 * (pool.size * groups.paged + window_blocks * groups.windowed) + slots * groups.recurrent <= 0.9 * free
    assert slots >= batch + 2 or not groups.recurrent
    assert window_blocks > groups.window // 16 or not groups.windowed
    assert pool.size * 16 > 2000


def test_large_states_shrink_the_batch_and_a_draft_models_count_too():
    assert sized(LARGE_HYBRID, 60 * GIB)[0] == sized(WINDOWED, 2 * GIB)[0] == 32
    assert 1 < sized(LARGE_HYBRID, 7 * GIB, drafts=[LARGE_HYBRID])[0] < sized(LARGE_HYBRID, 7 * GIB)[0] < 32
    with pytest.raises(SetupError, match="no room for the cache"):
        sized(LARGE_HYBRID, 400 * MIB)


def test_windows_leave_room_for_a_context_that_would_not_fit_if_every_layer_kept_it():
    assert 131_072 * (WINDOWED.paged + WINDOWED.windowed) > 60 * GIB
    assert sized(WINDOWED, 28 * GIB, length=131_072)[1].size >= 131_072 // 16


def test_windows_take_what_the_batch_can_see_however_many_blocks_are_asked_for():
    assert sized(WINDOWED, 60 * GIB, num_blocks=40)[1].group_sizes == (40, 0)
    assert 32 * 65 < sized(WINDOWED, 60 * GIB, num_blocks=20_000)[1].group_sizes[0] < 35 * 65


def test_a_model_with_only_full_attention_gets_a_context_for_each_sequence_and_no_other_group():
    _, pool = sized(CacheGroups(KIB), GIB, length=64)
    assert (pool.size, pool.group_sizes) == (32 * 4, (0, 0))
