"""Makes the docs' tables and chart from pytest-benchmark's JSON: python -m benchmarks.report RESULTS.json... -o PAGE.md

Each ratio comes from one file. Where several have a case, the one with the median ratio counts, or the lower of two,
among those that timed torch.compile if any did.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

FUSED = "ddpm_fast"
COMPILED = "torch.compile"
BANDWIDTH_REFERENCES = ("add", "copy")  # move the same bytes, and compute nothing
MIN_REPORTED_PAGE_FAULTS = 10  # per call
HEADLINE_OPS = (
    *("p_step", "q_sample", "q_sample_given", "trainer", "vlb_term"),
    *("diffusers.ddpm_step", "diffusers.ddim_step", "diffusers.add_noise"),
    *("diffusers.UniPC.30_steps", "diffusers.DPMSolver.30_steps"),
)
HEADLINE_SETUPS = ("1x4x64x64", "1x4x64x64 float32", "128x3x32x32", "128x3x32x32 float32", "8x16x21x90x160 bfloat16")


def get_baselines(group):
    return {
        name: measurements
        for name, measurements in group.items()
        if not name.startswith(FUSED) and name not in BANDWIDTH_REFERENCES
    }


def find_fastest_baseline(group):
    return min(get_baselines(group), key=lambda name: group[name]["seconds"])


def load_results(paths):
    """{section: {(op, setup): {implementation: measurements}}}, and the first file's machine."""
    repeats, machines = defaultdict(list), []
    for path in paths:
        run, groups = json.loads(path.read_text(encoding="utf-8")), defaultdict(dict)
        machines.append(run["machine_info"])
        for benchmark in run["benchmarks"]:
            info = benchmark["extra_info"]
            seconds = benchmark["stats"]["median"] / info.get("calls", 1)
            groups[(info["section"], *benchmark["group"].split(" ", 1))][info["contender"]] = info | {
                "seconds": seconds
            }
        for (section, op, setup), group in groups.items():
            if FUSED in group and get_baselines(group):
                suffix = f" (torch {machines[-1]['torch']})" * (machines[-1]["torch"] != machines[0]["torch"])
                repeats[section, op + suffix, setup].append(group)
    sections = defaultdict(dict)
    for (section, op, setup), groups in repeats.items():
        groups = [group for group in groups if COMPILED in group] or groups
        sections[section][op, setup] = sorted(groups, key=compute_speedup)[(len(groups) - 1) // 2]
    return sections, machines[0]


def format_duration(seconds):
    value, unit = (seconds * 1e6, "µs") if seconds < 0.9995e-3 else (seconds * 1e3, "ms")
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f} {unit}"


def compute_speedup(group, baseline=None):
    return group[baseline or find_fastest_baseline(group)]["seconds"] / group[FUSED]["seconds"]


def format_ratio(group, baseline=None):
    speedup = compute_speedup(group, baseline)
    return f"{speedup:.{1 if speedup >= 1.5 else 2}f}x"


def make_ratio_cell(baseline):
    return lambda group: baseline in group and format_ratio(group, baseline)


def format_time_and_speedup(group):
    """The ratio is bold if torch.compile was among the baselines. Otherwise the cell names the baseline."""
    speedup = (
        f"**{format_ratio(group)}**" if COMPILED in group else f"{format_ratio(group)} {find_fastest_baseline(group)}"
    )
    return f"{format_duration(group[FUSED]['seconds'])}, {speedup}"


def make_limit_fraction_cell(limit):
    def format_cell(group):
        if limit not in group:
            return None
        fused_seconds, limit_seconds = (
            group[name].get("kernel_seconds") or group[name]["seconds"] for name in (FUSED, limit)
        )
        return f"{limit_seconds / fused_seconds:.0%}"

    return format_cell


def make_time_cell(implementation, key="seconds"):
    return lambda group: (seconds := group.get(implementation, {}).get(key)) and format_duration(seconds)


def format_memory(group):
    min_bytes = min(measurements["peak_bytes"] for measurements in get_baselines(group).values())
    return f"{group[FUSED]['peak_bytes'] / 1e6:.2f} / {min_bytes / 1e6:.2f}"


def format_page_faults(group):
    """The page faults of ddpm_fast and of the fastest baseline."""
    counts = [group[name].get("page_faults", 0) for name in (FUSED, find_fastest_baseline(group))]
    return max(counts) >= MIN_REPORTED_PAGE_FAULTS and " / ".join(f"{count:,.0f}" for count in counts)


def render_table(title, groups, cell, by_setup=False):
    """Ops down and setups across, or the other way round. Empty rows and columns are left out."""
    cells = {key[::-1] if by_setup else key: text for key, group in groups.items() if (text := cell(group))}
    rows, columns = (list(dict.fromkeys(key[i] for key in cells)) for i in range(2))
    lines = [
        ["", *columns],
        ["---"] * (len(columns) + 1),
        *([row, *(cells.get((row, c), "") for c in columns)] for row in rows),
    ]
    return f"{title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) if cells else ""


def render_all_times(title, groups):
    """A column for each implementation."""
    cells = {
        (" ".join(key), name): {FUSED: measurements}
        for key, group in groups.items()
        for name, measurements in group.items()
    }
    return render_table(title, cells, make_time_cell(FUSED))


def render_pipelines(groups):
    """In `test_layer_models.py`, FUSED also has `layers=True`: its groups are those with a `[layers]` entry."""
    layers = f"{FUSED}[layers]"
    names = {"stock": "unpatched", f"{FUSED}[patched]": "patched", layers: "layers=True", COMPILED: "reduce-overhead"}
    cells = {
        (
            " ".join(key),
            (names | {FUSED: f"{'layers=True' if layers in group else 'patched'}, graph=True"}).get(name, name),
        ): f"{format_duration(item['seconds'])}, "
        f"{group['stock']['seconds'] / item['seconds']:.2f}x ({item['warm_up_seconds']:.2f} s)"
        for key, group in groups.items()
        for name, item in group.items()
    }
    return render_table("## Pipelines and models: time, speed-up over unpatched (warm-up)", cells, str)


def render_layers(groups):
    columns = {
        "call": make_time_cell(FUSED),
        "kernels": make_time_cell(FUSED, "kernel_seconds"),
        "speed-up over eager": make_ratio_cell("eager"),
        f"speed-up over {COMPILED}": make_ratio_cell(COMPILED),
        "share of copy bandwidth": make_limit_fraction_cell("copy"),
    }
    cells = {
        (" ".join(key).removeprefix("layers."), name): format_cell(group)
        for key, group in groups.items()
        for name, format_cell in columns.items()
    }
    return render_table("## Layer kernels", cells, lambda text: text)


def render_headlines(sections):
    groups = sections["core"] | sections["ops"] | sections["hosts"]
    headlines = {
        (f"patched {op}" if "stock" in group else op, setup if " " in setup else f"{setup} float32"): group
        for op in HEADLINE_OPS
        for setup in HEADLINE_SETUPS
        if (group := groups.get((op, setup))) and (COMPILED in group or "stock" in group)
    }
    return render_table("## Summary", headlines, format_time_and_speedup)


def render_page(sections, machine, chart_name, note=""):
    core, ops = sections["core"], sections["ops"]
    typical = {key: group for key, group in (core | ops).items() if key[1] == "128x3x32x32 float32"}
    every_op = core | ops | sections["irregular"]
    known = ("core", "ops", "irregular", "hosts", "loop", "pipelines", "layers")
    others = {name: item for name, item in sections.items() if name not in known}
    parts = [
        f"# Results: {machine['device']}\n",
        f"torch {machine['torch']}, Python {machine['python_version']}. {note}".strip() + "\n",
        render_headlines(sections),
        "A cell is the median time of a ddpm_fast call, and its speed-up over a baseline. A bold ratio "
        "is against the best of diffusers, eager torch and `torch.compile`. Where `torch.compile` wasn't run, the cell "
        "names the baseline. [benchmarks.md](benchmarks.md) has the method and the commands.\n",
        chart_name and f"![Speed-up over the fastest baseline]({chart_name})\n",
        render_all_times(
            "## `sample`, and the unpatched diffusers loop with the model eager or compiled", sections["loop"]
        ),
        render_pipelines(sections["pipelines"]),
        render_layers(sections["layers"]),
        render_table("## Steps and noising", core, format_time_and_speedup, True),
        render_table("### Against diffusers", core, make_ratio_cell("diffusers"), True),
        render_table(
            "### Speed relative to a `torch.add` that moves the same bytes",
            core,
            make_limit_fraction_cell("add"),
            True,
        ),
        render_table(
            "### Speed relative to a copy that moves the same bytes", core, make_limit_fraction_cell("copy"), True
        ),
        render_table("## The other ops", ops, format_time_and_speedup),
        render_table("## Irregular shapes and layouts", sections["irregular"], format_time_and_speedup, True),
        render_table("## Patched libraries, against their unpatched calls", sections["hosts"], format_time_and_speedup),
        *(render_table(f"## {name.capitalize()}", groups, format_time_and_speedup) for name, groups in others.items()),
        render_table("## Time on the GPU alone", core | ops, make_time_cell(FUSED, "kernel_seconds")),
        render_table("## The Triton backend's whole call", core | ops, make_time_cell(f"{FUSED}[triton]")),
        render_table("## The torch backend", typical, make_time_cell(f"{FUSED}[torch]")),
        render_table("## Peak memory in MB, ddpm_fast / the smallest baseline", typical, format_memory),
        render_table(
            f"## Page faults per call, ddpm_fast / baseline, where either has {MIN_REPORTED_PAGE_FAULTS}",
            every_op,
            format_page_faults,
        ),
    ]
    return "\n".join(filter(None, parts))


def draw_chart(groups, machine, path):
    """False if there are too few sizes to be worth one."""
    groups = {key: group for key, group in groups.items() if COMPILED in group and key[1].endswith(" float32")}
    ops, setups = (list(dict.fromkeys(key[i] for key in groups)) for i in range(2))
    if len(setups) < 2:
        return False
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for i, op in enumerate(ops):
        positions = [
            (j + (i + 0.5) * 0.8 / len(ops) - 0.4, compute_speedup(groups[op, s]))
            for j, s in enumerate(setups)
            if (op, s) in groups
        ]
        bars = axes.bar([x for x, _ in positions], [ratio for _, ratio in positions], 0.8 / len(ops), label=op)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(setups)), [setup.removesuffix(" float32") for setup in setups], fontsize=8)
    axes.set(ylabel="times the fastest baseline's speed", title=f"float32, {machine['device']}")
    axes.legend(fontsize=8, loc="upper left")
    figure.savefig(path, dpi=110)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--note", default="", help="for the page's first paragraph, such as the commit")
    arguments = parser.parse_args()
    sections, machine = load_results(arguments.results)
    image = arguments.output.with_suffix(".png")
    chart_name = draw_chart(sections["core"], machine, image) and image.name
    arguments.output.write_text(render_page(sections, machine, chart_name, arguments.note), encoding="utf-8")


if __name__ == "__main__":
    main()
