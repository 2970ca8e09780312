"""Full, window and recurrent groups: what each holds, and where a prefix can resume."""

import itertools

import pytest

from ktserve.kvcache.sizes import pool_pages
from ktserve.kvcache.store import PrefixStore
from tests.stand_in import ENTRY_BYTES, StandIn, alone, request
from tests.test_scheduler import words


def test_pools_never_shrink_as_any_size_grows():
    axes = [(1, 9, 128, 4096, 10**6, 0), (16, 100, 4096, 2**17), (1, 8, 64), (1, 512, 8192)]
    for at in itertools.product(*(range(len(axis)) for axis in axes)):
        sizes = [axis[n] for axis, n in zip(axes, at, strict=True)]
        for grown, axis in enumerate(axes):
            larger = [*sizes[:grown], axis[min(at[grown] + 1, len(axis) - 1)], *sizes[grown + 1 :]]
            assert pool_pages(*sizes) <= pool_pages(*larger)


def test_a_wide_windows_prefixes_take_no_more_bytes_than_the_full_pool():
    def kept(relative_size):
        return pool_pages(128, 3 << 16, 1, 0, relative_size) - pool_pages(128, 3 << 16, 1, 0, 10**9)

    assert [kept(size) for size in (0, 1, 8, 24)] == [1536, 1536, 1536, 512]


def test_a_window_frees_its_old_keys():
    model = StandIn(16384, 256, 2, windows=(0, 128))
    full, window = (group.pool for group in model.cache.paged)
    assert window.capacity < full.capacity / 6
    model.add(request(0, words(0, 16000), 100))
    while len(model.tokens(0)) < 99:
        model.step()
        assert window.capacity - window.available <= (128 + 64) // 16
    assert full.capacity - full.available > 1000
    assert model.computed == 16098


def test_a_full_batch_of_windows_is_never_preempted():
    model = StandIn(8 * 800, 200, 8, windows=(0, 100), ahead="overlap")
    model.run(*(request(n, words(n, 600 + n), 100) for n in range(8)))
    assert model.computed == sum(600 + n + 99 for n in range(8))


@pytest.mark.parametrize("keeps_replies", [True, False])
@pytest.mark.parametrize("kind", [{"slots": 6}, {"windows": (0, 20)}, {"windows": (20,)}], ids=str)
def test_each_turn_computes_little_more_than_its_new_tokens(kind, keeps_replies):
    model, history = StandIn(8192, 64, 2, **kind), []
    for turn in range(10):
        history += words(turn, 70)
        # A template that thinks opens each reply with tokens that it leaves out of the history.
        asked = request(turn, history + [1, 2, 3] * (not keeps_replies), 60)
        before = model.computed
        model.run(asked)
        assert model.computed - before <= 70 + 60 + (16 if keeps_replies else 3 + 24)
        history += alone(asked) * keeps_replies


def test_a_conversations_window_outlasts_another_long_prompt():
    model, first = StandIn(16384, 256, 2, windows=(0, 64)), request(0, words(0, 500), 30)
    model.run(first)
    model.run(request(1, words(1, 12000)))
    assert model.run(request(2, first.prompt + alone(first) + [1] * 20)) == [528]


@pytest.mark.parametrize(
    ("kind", "cached"),
    [
        ({"slots": 9}, [0, 0, 1488]),
        # The second resumes at a checkpoint, unless the store had room for every window.
        ({"windows": (0, 20)}, [0, 1024, 1488]),
        ({"windows": (0, 20), "store": PrefixStore(1 << 20)}, [0, 1488, 1488]),
    ],
)
def test_a_shared_system_prompt_is_kept(kind, cached):
    model = StandIn(16384, 128, 2, **kind)
    prompts = [words(-1, 1500) + words(number, 3000) for number in range(3)]
    assert [model.run(request(*pair))[0] for pair in enumerate(prompts)] == cached


def test_windows_that_were_only_passed_displace_nothing_in_the_store():
    model = StandIn(2048, 64, 1, windows=(0, 20), store=PrefixStore(60 * ENTRY_BYTES))
    model.run(request(0, words(0, 500)))
    model.run(request(1, words(1, 2000)))
    assert model.run(request(2, words(0, 500))) == [496]


def test_streams_that_fill_the_states_pool_store_no_snapshot_twice():
    model = StandIn(4096, 512, 4, slots=12, store=PrefixStore(1 << 20))
    model.run(*(request(n, words(n, 32), 200) for n in range(4)))
    # Only those of the prompts had to make room.
    assert 0 < model.saved <= 4
    turn = request(9, words(0, 32) + alone(request(0, words(0, 32), 200)))
    assert model.run(turn) == [224]


def test_a_state_that_is_quicker_to_compute_again_is_not_stored():
    model = StandIn(4096, 512, 1, slots=4, store=PrefixStore(1 << 20), least_stored_state=100)
    prompts = [words(n, length) for n, length in enumerate([90, 130, 30, 31, 32, 33])]
    for n, prompt in enumerate(prompts):
        model.run(request(n, prompt))
    assert model.saved == 1
    assert [model.run(request(9 + n, prompts[n])) for n in range(2)] == [[0], [112]]
