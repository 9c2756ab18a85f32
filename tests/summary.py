"""A pytest plugin that implements `--quick`, and reports missing libraries and unfinished tests."""

import re
from pathlib import Path

import pytest

IMPORT_ERROR_PATTERN = re.compile(r"could not import '(\w+)|([\w-]+) doesn't import")
SLOW_MARKERS = ("slow", "compiles", "toolchain", "hub", "triton")
DISPLAY_NAMES = {
    "diffusion": "DiT or MAR",
    "denoising_diffusion_pytorch": "denoising-diffusion-pytorch",
    "guided_diffusion": "guided-diffusion",
    "improved_diffusion": "improved-diffusion",
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip slow tests and emulated backends")
    parser.addoption("--primary-backends", action="store_true", help="skip CUDA on the host, and older CPU kernels")
    parser.addoption("--unfinished", type=Path, metavar="FILE", help="on an interrupt, list the unfinished tests here")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # under xdist, the controller receives every report
        config.pluginmanager.register(UnfinishedTestRecorder(config))


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("quick") or config.getoption("primary_backends")):
        return
    from ddpm_fast import _native

    # Parameters of conftest's device fixtures. The first needs a build, and the others repeat the best CPU kernels.
    redundant_backends = {"cuda-on-host", *(f"cpu-{name}" for name in _native.list_instruction_sets()[:-1])}

    excluded_markers = SLOW_MARKERS if config.getoption("quick") else ()

    def is_selected(item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        is_redundant = any(isinstance(value, str) and value in redundant_backends for value in values)
        return not is_redundant and not any(map(item.get_closest_marker, excluded_markers))

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


def pytest_terminal_summary(terminalreporter):
    missing_modules = {
        match[1] or match[2]
        for report in terminalreporter.stats.get("skipped", [])
        if (match := IMPORT_ERROR_PATTERN.search(str(report.longrepr[2])))
    }
    if missing_modules:
        names = ", ".join(sorted({DISPLAY_NAMES.get(name, name) for name in missing_modules}))
        terminalreporter.write_line(f"NOT TESTED, since this Python can't import them: {names}", yellow=True)


class UnfinishedTestRecorder:
    def __init__(self, config):
        self.config, self.pending, self.running = config, {}, {}

    def pytest_collection_finish(self, session):
        self.pending = dict.fromkeys(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self.pending = self.pending or dict.fromkeys(ids)

    def pytest_runtest_logstart(self, nodeid):
        self.running[nodeid] = self.pending.pop(nodeid, None)

    def pytest_runtest_logfinish(self, nodeid):
        self.running.pop(nodeid, None)

    def pytest_keyboard_interrupt(self):
        """Write immediately: after a timeout, a run that is slow to exit is killed."""
        if path := self.config.getoption("unfinished"):
            lines = [f"cut off: {name}" for name in self.running] + [f"not started: {name}" for name in self.pending]
            path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
