"""An engine that stalls or dies. The faults come from an operator that a rule installs."""

import os
import time
from pathlib import Path

import httpx
import psutil
import pytest

from ktserve.engine import watchdog
from ktserve.operators import Operator
from tests.serving import running


class Hangs(Operator):
    """Stops for as long as the file `switch` exists."""

    def __init__(self, *args, switch, **kwargs):
        super().__init__(*args, **kwargs)
        self.switch = Path(switch)

    def forward(self, x):
        while self.switch.exists():
            time.sleep(0.05)
        return self.orig_module(x)


def test_requests_get_an_error_and_the_engine_comes_back(tiny_granite, tmp_path):
    switch, rules = tmp_path / "switch", tmp_path / "rules.yaml"
    replacement = f"{{class: {__name__}.Hangs, kwargs: {{switch: '{switch}'}}}}"
    rules.write_text(f"- {{match: {{name: lm_head}}, replace: {replacement}}}")
    # Longer than the engine's imports take on a busy machine.
    flags = ["--optimize_config_path", rules, "--stall_seconds", 45]
    with running("--model_path", tiny_granite.folder, *flags) as server:

        def complete():
            body = {"prompt": "Hi", "max_tokens": 2}
            return httpx.post(f"{server.url}/v1/completions", json=body, timeout=200)

        switch.touch()
        stalled = complete()
        switch.unlink()
        assert (stalled.status_code, "stalled" in stalled.text) == (500, True)
        assert "while running a step" in server.log()
        assert 'test_faults.py", line' in server.log()
        assert httpx.get(f"{server.url}/health").status_code == 503
        server.wait_until_ready()

        [engine] = psutil.Process(server.process.pid).children()
        engine.kill()
        assert complete().status_code in (500, 503)
        server.wait_until_ready()
        assert complete().status_code == 200
        assert "the engine was killed" in server.log()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_slow_disk_is_no_stall_until_it_stops(monkeypatch, caplog):
    statuses, reads = [], iter(range(30))

    def end_thread(status):
        statuses.append(status)
        raise SystemExit

    monkeypatch.setattr(watchdog, "_blocks_read", lambda: next(reads, 30))
    monkeypatch.setattr(watchdog.faulthandler, "dump_traceback", lambda: None)
    monkeypatch.setattr(os, "_exit", end_thread)
    watchdog.Watchdog(0.04).note("loading weights")
    while not statuses:
        time.sleep(0.01)
    assert statuses == [watchdog.STALLED_STATUS]
    assert 0 < caplog.text.index("the disk is slow") < caplog.text.index("s while loading weights")
