"""Each benchmark's results as Markdown tables. The performance page quotes some of them."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean, mean

from tools.bench.timing import Row

NAMES = {
    "ours": "Ours",
    "ours_fused": "Ours, fused",
    "ours_ordinary": "Ours, ordinary ops",
    "keras": "Keras 3",
    "keras_sync": "Keras 3 sync",
    "tf_keras": "tf-keras",
    "horovod": "Horovod's",
    "plain": "Plain batch norm",
    "group": "GroupNorm",
}


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def ms(time: Row) -> str:
    """The median, and half the interquartile range."""
    digits = 0 if time["ms"] >= 100 else 1 if time["ms"] >= 1 else 2
    return f"{time['ms']:.{digits}f} ±{(time['q3'] - time['q1']) / 2:.{digits}f}"


def speed_up(rows: list[Row], name: str, digits: int = 2) -> str:
    if name not in rows[0]["times"]:
        return "-"
    ratios = (row["times"][name]["ms"] / row["times"]["ours"]["ms"] for row in rows)
    return f"{geometric_mean(ratios):.{digits}f}×"


def layer_table(rows: list[Row]) -> str:
    names = [name for name in NAMES if name in rows[0]["times"]]
    lines = [[tuple(row["shape"]), *(ms(row["times"][name]) for name in names)] for row in rows]
    lines.append(["Time ÷ ours", *(speed_up(rows, name) for name in names)])
    return table(["Shape; ms", *(NAMES[name] for name in names)], lines)


def layer(results: Row) -> str:
    settings = results["settings"]
    alone = settings["One device"]
    names = [name for name in NAMES if name != "ours" and name in alone[0]["times"]]
    lines = [[label, *(speed_up(rows, name) for name in names)] for label, rows in settings.items()]
    ratios = table(["Time ÷ ours", *(NAMES[name] for name in names)], lines)
    return "\n".join([ratios, layer_table(alone), layer_table([results["fused"]])])


def chains(results: Row) -> str:
    def cells(row: Row) -> list[str]:
        ours, theirs = (row["times"][name] for name in ("ours", "pytorch"))
        return [ms(ours), ms(theirs), f"{ours['ms'] / theirs['ms']:.2f}×"]

    pairs = zip(results["batch"], results["group"], strict=True)
    lines = ([tuple(batch["shape"]), *cells(batch), *cells(group)] for batch, group in pairs)
    head = [name for kind in ("Batch", "Group") for name in (f"{kind} norm", "PyTorch's", "Ratio")]
    return table(["Shape; ms a layer", *head], lines)


def cost(times: Row, name: str) -> str:
    """A step's time with that layer, against one with no sync."""
    return f"{times[name]['ms'] / times['no_sync']['ms']:.2f}×" if name in times else "-"


def exchange(results: Row) -> str:
    names = {"direct": "Direct", "all_reduce": "All-reduce"}
    names |= {name: NAMES[name] for name in ("keras", "keras_sync")}
    lines = (
        [job, ms(times["no_sync"]), *(cost(times, name) for name in names)]
        for job, times in results.items()
    )
    return table(["Step ÷ no sync", "No sync, ms", *names.values()], lines)


def models(results: list[Row]) -> str:
    lines = [
        [NAMES[name] + ", compiled" * row["compiled"], ms(t), round(t["step_mb"])]
        for row in results
        for name, t in row["times"].items()
    ]
    return table(["Layer", "Step, ms", "Step's peak, MB"], lines)


def simulated(results: list[Row]) -> str:
    def line(row: Row) -> list[object]:
        other, label = ("nccl", "NCCL") if "nccl" in row["times"] else ("no_sync", "no sync")
        ours, theirs = (
            row["times"][name]["ms"] * 1e3 / row["layers"] for name in ("direct", other)
        )
        waits = "; ".join(f"{row['waits'][name]:g}" for name in ("direct", other))
        figures = round(ours), round(theirs), f"{ours / theirs:.2f}×", waits
        return [f"{row['gpus']} GPUs, against {label}", *figures]

    head = ["Host's time for a layer, µs", "Exchange", "The other", "Ratio"]
    return table([*head, "Waits for each GPU: exchange; other"], map(line, results))


def gpu(results: Row) -> str:
    def line(row: Row, compiled: Row) -> list[object]:
        times = [*row["times"].values(), *compiled["times"].values(), {"ms": row["floor_ms"]}]
        return [tuple(row["shape"]), *(round(time["ms"] * 1e3) for time in times)]

    head = [NAMES[name].replace("tf-keras", "cuDNN") for name in results["layers"][0]["times"]]
    head += [f"{NAMES[name]}, compiled" for name in results["compiled"][0]["times"]]
    lines = map(line, results["layers"], results["compiled"])
    return "\n".join([table(["Shape; µs", *head, "Floor"], lines), models(results["resnet"])])


def serving(results: Row) -> str:
    def line(onednn: str, row: Row) -> list[object]:
        times = row["times"]
        ratio = times["ours"]["ms"] / times["folded"]["ms"]
        return [onednn, row["batch"], *map(ms, times.values()), f"{ratio:.2f}×"]

    head = ["oneDNN", "Batch", "Ours, ms", "Stripped, ms", "Folded, ms", "Ours ÷ folded"]
    return table(head, (line(onednn, row) for onednn, rows in results.items() for row in rows))


def scaling(results: Row) -> str:
    alone, idle = results["messages"].values()
    sizes = [[NAMES[name], seconds] for name, seconds in results["sizes"].items()]
    memory = [
        [label, ms(t), round(t["step_mb"]), round(t["xla_mb"])]
        for label, t in zip(("Plain", "`Recompute`"), results["recompute"].values(), strict=True)
    ]
    messages = [ms(alone), ms(idle), f"{idle['ms'] / alone['ms']:.2f}×"]
    return "\n".join(
        [
            table(["100 sizes", "Total, s"], sizes),
            table(["Blocks", "Step, ms", "Step's peak, MB", "Compiled, MB"], memory),
            table(["50 layers alone, ms", "With messages, ms", "Ratio"], [messages]),
        ]
    )


def horovod(results: Row) -> str:
    timer = table(
        ["HOROVOD_CYCLE_TIME", "50 layers, ms", "The same without sync, ms"],
        ([cycle, ms(t["sync"]), ms(t["no_sync"])] for cycle, t in results["cycle"].items()),
    )
    return "\n".join([layer_table(results["layer"]), timer])


def workers(results: Row) -> str:
    def line(name: str, times: Row) -> list[str]:
        alone, groups = times["no_sync"]["ms"], times.get("groups")
        ours, bare = ((times[key]["ms"] - alone) / 50 for key in ("sync", "bare"))
        grouped = f"{ms(groups)} ({groups['ms'] / alone:.2f}×)" if groups else "-"
        costs = f"{ours:.2f}", f"{bare:.2f}", f"{ours / bare:.2f}×"
        return [name, ms(times["no_sync"]), grouped, ms(times["sync"]), *costs]

    head = ["50 layers; ms", "No sync", "Groups of 2", "Full sync"]
    head += ["Sync adds, a layer", "Two bare all-reduces add", "Ratio"]
    return table(head, (line(*item) for item in results.items()))


def pyramid(results: Row) -> str:
    forms = {"each_level": "A layer for each level", "parallel": "`Parallel`", "list": "A list"}
    lines = []
    for where, times in results.items():
        added = {form: times[form]["ms"] - times[f"{form}_no_sync"]["ms"] for form in forms}
        for form, label in forms.items():
            fall = f"{added['each_level'] / added[form]:.1f}×"
            steps = ms(times[f"{form}_no_sync"]), ms(times[form])
            lines.append([where, label, *steps, f"{added[form]:.1f}", fall])
    return table(["Head; ms", "Form", "No sync", "Sync", "Sync adds", "Falls by"], lines)


def size_label(size: int) -> str:
    return f"{size / 1e3:.0f} kB" if size < 1e6 else f"{size / 1e6:g} MB"


def collectives(results: list[Row]) -> str:
    sizes = [size_label(int(size)) for size in results[0]["times"]]
    ordered = sorted(results, key=lambda row: row["backend"])
    measured = [[r["backend"], r["workers"], *map(ms, r["times"].values())] for r in ordered]
    return table(["All-reduce, ms", "Workers", *sizes], measured)


def seeds(errors: list[float]) -> str:
    return f"{mean(errors):.1f} ({min(errors):.1f} to {max(errors):.1f})"


def advice(results: list[Row]) -> str:
    def verdict(found: Row) -> str:
        return f"{found['spread']:.2f}: {'sync' if found['needed'] else 'no sync'}"

    lines = [
        ["Spread and advice, before training", *(verdict(row["fresh"]) for row in results)],
        ["Spread and advice, after training", *(verdict(row["trained"]) for row in results)],
        ["Test error without sync, %", *(seeds(row["plain"]) for row in results)],
        ["Test error with sync, %", *(seeds(row["ours"]) for row in results)],
    ]
    return table(["Images a replica", *(str(row["per_replica"]) for row in results)], lines)


def accuracy(results: list[Row]) -> str:
    ordered = sorted(results, key=lambda row: row["per_replica"])
    lines: dict[str, list[str]] = {}
    for row in ordered:
        lines.setdefault(NAMES[row["norm"]], []).append(seeds(row["errors"]))
    counts = sorted({row["per_replica"] for row in results})
    head = ["Test error, %; images a replica:", *map(str, counts)]
    return table(head, ([name, *cells] for name, cells in lines.items()))


def headline(
    exchange: Row,
    models: list[Row],
    simulated: list[Row],
    layer: Row,
    scaling: Row,
    accuracy: list[Row],
) -> str:
    """The README's two tables. Each argument holds the results of the benchmark of that name."""
    routes = {
        "direct": "Ours, direct exchange",
        "all_reduce": "Ours, all-reduce",
        "keras": "Keras 3, no sync",
        "keras_sync": "Keras 3, sync",
    }
    steps = (
        [job, *(cost(times, name) for name in routes)]
        for job, times in exchange.items()
        if "keras" in times  # Jobs that do not run Keras's layer stay on the performance page.
    )
    alone, two, group = (
        layer["settings"][name]
        for name in ("One device", "2 replicas, through an all-reduce", "`GroupNormalization`")
    )
    error = {r["norm"]: f"{mean(r['errors']):.1f}%" for r in accuracy if r["per_replica"] == 1}
    plain, recomputed = (own["step_mb"] for own in scaling["recompute"].values())
    resnet, (few, many) = models[0]["times"], simulated

    def ratio(times: Row, ours: str, other: str) -> str:
        return f"{times[ours]['ms'] / times[other]['ms']:.2f}×"

    figures = {
        "A step of ResNet-50 on 2 replicas of one process": (
            f"{ratio(resnet, 'ours', 'keras')} the time of Keras 3 without sync, and "
            f"{ratio(resnet, 'ours', 'keras_sync')} that of Keras 3 with it"
        ),
        "The host's time for a layer, on simulated GPUs of one process": (
            f"{ratio(few['times'], 'direct', 'no_sync')} that of no sync on {few['gpus']} GPUs, "
            f"and {ratio(many['times'], 'direct', 'nccl')} that of NCCL on {many['gpus']}"
        ),
        "Test error on digits, at 1 image a replica": (
            f"{error['ours']}, against {error['plain']} without sync"
        ),
        "One layer on one device": (
            f"{speed_up(alone, 'keras', 1)} as fast as Keras 3's, and "
            f"{speed_up(alone, 'tf_keras', 1)} as fast as tf-keras's"
        ),
        "One layer on 2 replicas, through an all-reduce": (
            f"{speed_up(two, 'keras_sync', 1)} as fast as Keras 3's `synchronized=True`, and "
            f"{speed_up(two, 'keras', 1)} as fast as its layer without sync"
        ),
        "`GroupNormalization`": f"{speed_up(group, 'keras', 1)} as fast as Keras 3's",
        "A 3-D network with `Recompute`": f"{1 - recomputed / plain:.0%} less memory in a step",
    }
    first = table(["A step's time ÷ ours with no sync", *routes.values()], steps)
    return "\n".join([first, table(["Other figures", "Ours"], figures.items())])
