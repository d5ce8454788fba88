"""Formats a run's results as Markdown tables and as a chart."""

import math
import statistics

from benchmarks.implementations import is_anypca

# The journal has every traceback. The report shows this many for each step.
MAX_TRACEBACKS = 20
RIGHT_ALIGNED_COLUMNS = {
    *("seconds", "ms", "extra MB", "error", "scores' error", "k"),
    *("speed-up", "geometric mean", "minimum"),
}


def group_records(records, *keys):
    """Group the records that have the first key, which identifies their type, by all the keys."""
    groups = {}
    for record in records:
        if keys[0] in record:
            groups.setdefault(", ".join(record[key] for key in keys), []).append(record)
    return groups


def select_timed_records(records):
    return [record for record in records if "workload" in record and record.get("seconds")]


def find_fastest_peers(records):
    """Return the fastest eligible peer of each peer group. The default group is ""."""
    if records[0].get("has_baseline"):
        return {}
    peers = [
        record
        for record in select_timed_records(records)
        if not is_anypca(record["name"]) and record["is_eligible"]
    ]
    peers.sort(key=lambda record: -record["seconds"])
    return dict(sorted({peer.get("peer_group", ""): peer for peer in peers}.items()))


def format_title(results):
    if results.get("is_dry_run"):
        return "Dry run on the CUDA emulator: no GPU was used, and nothing here is a result"
    return f"Benchmark on {results['hardware']}"


def format_markdown(results):
    records = results["records"]
    sections = [
        [f"# {format_title(results)}"],
        [f"`{results['command']}`, on {results['date']}."],
        [", ".join(f"{name} {version}" for name, version in results["versions"].items()) + "."],
        _format_table("step | seconds | outcome | cases", map(_format_step_row, results["steps"])),
        _format_table(
            "accuracy | backend | contract | covariance in | kernels on | fell back | error | k",
            (_format_accuracy_row(record) for record in records if "accuracy_check" in record),
        ),
        *_format_comparison_tables(records),
        _format_stage_table([record for record in records if "stage_seconds" in record]),
        _format_table("sweep | candidate | ms | note | error", _iter_sweep_rows(records)),
        _format_fallbacks(records),
        *map(_format_step_details, results["steps"]),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _format_table(header, rows):
    lines = [f"| {' | '.join(row)} |" for row in rows]
    alignments = [
        "--:" if name in RIGHT_ALIGNED_COLUMNS or name.endswith(" ms") else "---"
        for name in header.split(" | ")
    ]
    return [f"| {header} |", f"|{'|'.join(alignments)}|", *lines] if lines else []


def _format_step_row(step):
    counts = ", ".join(f"{count} {outcome}" for outcome, count in step.get("counts", {}).items())
    return [step["name"], f"{step['seconds']:.0f}", step["outcome"], counts]


def _format_accuracy_row(record):
    return [
        record["accuracy_check"],
        record["backend"],
        record["contract"],
        " then ".join(record.get("compute_dtypes", [])),
        ", ".join(record.get("kernels", [])),
        "yes" if record["fallbacks"] else "no",
        _format_error(record),
        str(record.get("k", "")),
    ]


def _format_comparison_tables(records):
    """Return the table of anypca's mean speed-ups, and the table of all measurements."""
    rows, speedups = [], {}
    for workload, group in group_records(records, "workload").items():
        peers = find_fastest_peers(group)
        if not group[0].get("has_baseline"):
            group.sort(key=lambda record: not is_anypca(record["name"]))
        first = group[0]
        for record in group:
            notes = [
                f"best {name} peer" if name else "best peer"
                for name, peer in peers.items()
                if record is peer
            ]
            if record.get("has_baseline") and record.get("seconds") and first.get("seconds"):
                notes.append(f"{first['seconds'] / record['seconds']:.2f}x")
            elif is_anypca(record["name"]) and record.get("seconds") and record["is_eligible"]:
                for name, peer in peers.items():
                    speedup = peer["seconds"] / record["seconds"]
                    key = record.get("category", "all"), record["name"], record["backend"], name
                    speedups.setdefault(key, []).append(speedup)
                    notes.append(f"**{speedup:.2f}x**" + f" over {name}" * bool(name))
            label = record["name"] + " (fell back)" * bool(record.get("fallbacks"))
            measurement = _format_measurement(record, ", ".join(notes))
            rows.append([workload * (record is first), label, record["backend"], *measurement])
    header = "workload | implementation | backend | ms | speed-up | extra MB | error"
    return _format_speedup_table(speedups), _format_table(f"{header} | scores' error | k", rows)


def _format_speedup_table(speedups):
    def get_sort_key(key):
        # Real data comes first, and a fixed k before a variance target.
        category = key[0]
        return not category.startswith("real"), "%" in category, category

    rows = []
    for key in sorted(speedups, key=get_sort_key):
        category, name, backend, peer_group = key
        values = speedups[key]
        label = category + f", over {peer_group}" * bool(peer_group)
        summary = f"{statistics.geometric_mean(values):.2f}x", f"{min(values):.2f}x"
        rows.append([label, name, backend, str(len(values)), *summary])
    header = "speed-ups on | implementation | backend | workloads | geometric mean | minimum"
    return _format_table(header, rows)


def _format_measurement(record, speedup_text):
    if "seconds" not in record:
        return [f"not run: {record.get('skip_reason', 'failed')}", "", "", "", "", ""]
    return [
        _format_milliseconds(record["seconds"]),
        speedup_text if record["is_eligible"] else "inaccurate",
        "" if record["extra_bytes"] is None else f"{record['extra_bytes'] / 1e6:,.0f}",
        _format_error(record),
        _format_error(record, "scores_error"),
        str(record["k"]),
    ]


def _format_stage_table(records):
    stage_columns = [f"{stage} ms" for stage in records[0]["stage_seconds"]] if records else []
    rows = (
        [record["workload"], record["backend"], " then ".join(record["compute_dtypes"])]
        + [_format_milliseconds(seconds) for seconds in record["stage_seconds"].values()]
        for record in records
    )
    header = " | ".join(["anypca's stages", "backend", "covariance in", *stage_columns])
    return _format_table(header, rows)


def _iter_sweep_rows(records):
    for sweep, group in group_records(records, "sweep", "backend").items():
        # A candidate whose kernel fell back was timed on other code, so it cannot be the best.
        eligible = [
            record
            for record in group
            if record.get("seconds") and record["is_accurate"] and not record["fallbacks"]
        ]
        best = min(eligible, key=lambda record: record["seconds"], default=None)
        for record in group:
            labels = sweep * (record is group[0]), record["name"]
            if "seconds" not in record:
                yield [*labels, "", "failed", ""]
                continue
            notes = ["**best**"] * (record is best) + ["inaccurate"] * (not record["is_accurate"])
            notes += ["fell back"] * bool(record["fallbacks"])
            milliseconds = _format_milliseconds(record["seconds"])
            yield [*labels, milliseconds, ", ".join(notes), _format_error(record)]


def _format_fallbacks(records):
    lines = dict.fromkeys(
        f"- {record['backend']}: {message}"
        for record in records
        for message in record.get("fallbacks", ())
    )
    return ["## Kernels that fell back", "", *lines] if lines else []


def _format_step_details(step):
    """Return the lines with a step's output, its failures and its reasons for skipping."""
    cases = step.get("cases", [])
    failures = [case for case in cases if case[1] != "skipped"]
    skipped_by_reason = {}
    for case, outcome, detail in cases:
        if outcome == "skipped":
            skipped_by_reason.setdefault(detail.strip().rpartition("\n")[2], []).append(case)
    lines = _format_code_block(step.get("output", ""))
    for index, (case, outcome, detail) in enumerate(failures):
        lines += [f"`{case}` {outcome}.", ""]
        lines += _format_code_block(detail) if index < MAX_TRACEBACKS else []
    for reason, skipped in skipped_by_reason.items():
        others = f" and {len(skipped) - 1} more" * (len(skipped) > 1)
        lines.append(f"- Skipped `{skipped[0]}`{others}: {reason}")
    return [f"## {step['name']}", "", *lines] if lines else []


def _format_code_block(text):
    return ["````", text.strip("\n"), "````", ""] if text.strip() else []


def _format_milliseconds(seconds):
    if seconds is None:
        return "not timed"
    milliseconds = seconds * 1e3
    return f"{milliseconds:,.{0 if milliseconds >= 100 else 1 if milliseconds >= 1 else 3}f}"


def _format_error(record, key="error"):
    return "" if record.get(key) is None else f"{record[key]:.0e}"


def save_chart(results, path):
    from matplotlib.figure import Figure

    groups = group_records(select_timed_records(results["records"]), "workload")
    column_count = 2 if len(groups) in (2, 4, 8) else min(len(groups), 3)
    row_count = math.ceil(len(groups) / column_count)
    figure = Figure(figsize=(6 * column_count, 2.6 * row_count + 0.5), layout="constrained")
    legend = "(hatched: outside the accuracy contract)"
    figure.suptitle(f"Milliseconds on {results['hardware']}\n{legend}")
    for index, (workload, group) in enumerate(groups.items(), 1):
        group.sort(key=lambda record: -record["seconds"])
        axes = figure.add_subplot(row_count, column_count, index, title=workload)
        bars = axes.barh(
            [f"{record['name']} ({record['backend']})" for record in group],
            [record["seconds"] * 1e3 for record in group],
            color=["#1f6feb" if is_anypca(record["name"]) else "#b1b8c0" for record in group],
            hatch=["" if record.get("is_accurate", True) else "///" for record in group],
            edgecolor="white",
        )
        labels = [_format_milliseconds(record["seconds"]) for record in group]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
        axes.margins(x=0.18)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
