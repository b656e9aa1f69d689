"""Packs the kernels into as few launches as pays, since a launch costs as much as a small kernel.

a = f(x); b = g(a), row by row; c = h(z)    become one launch: a then b on each strip, and c beside them
"""

from collections import Counter
from itertools import chain, groupby

from schuss.compiler.cuda.schedule.launch_groups import Launch, LaunchPlanner
from schuss.compiler.cuda.schedule.tile_fusion import strip_counts
from schuss.compiler.cuda.target import Gpu
from schuss.compiler.loopir.kernel import Kernel
from schuss.compiler.loopir.loops import loops_of
from schuss.compiler.lowering.pipeline import listed
from schuss.compiler.program import Observer


def schedule(kernels: list[Kernel], gpu: Gpu, observe: Observer) -> list[Launch]:
    """No launch reaches across the edge of a loop, but one may run all its steps, or all the program's."""
    runs = [list(run) for _, run in groupby(kernels, lambda kernel: kernel.loop)]
    planners = [LaunchPlanner(run, gpu) for run in runs]
    plans = [entry for planner in planners for entry in planner.plans.items()]
    observe("mapping", lambda: listed(f"{kernel.loops}: {plan.mapping}" for kernel, plan in plans))
    grouped = [
        _best_grouping(_most_urgent_first(run, planner), _strip_counts(run, gpu), planner)
        for run, planner in zip(runs, planners, strict=True)
    ]
    observe("launch_groups", lambda: listed(chain.from_iterable(grouped)))
    result = []
    for run, launches, planner in zip(runs, map(_hoisted, grouped, planners), planners, strict=True):
        options, loop = [launches], run[0].loop
        if len(run) == sum(loop in (None, *loops_of(kernel)) for kernel in kernels):  # nothing else is inside
            counts = _strip_counts(run, gpu) if loop else [1]
            options += ([launch] for count in counts if (launch := planner.repeating(run, count)))
        result += min(options, key=lambda option: sum(launch.time for launch in option))
    return result


def _strip_counts(kernels: list[Kernel], gpu: Gpu) -> list[int]:
    votes = Counter(count for kernel in kernels for count in sorted(strip_counts(kernel, gpu.sm_count)))
    return sorted({1, *(count for count, _ in votes.most_common(gpu.costs.strip_counts_tried))})


def _most_urgent_first(kernels: list[Kernel], planner: LaunchPlanner) -> list[Kernel]:
    """By the length of the longest path that waits for each."""
    urgency = dict.fromkeys(kernels, 0.0)
    for kernel in reversed(kernels):
        urgency[kernel] += planner.costs.launch + planner.time(kernel)
        for hazard in planner.hazards[kernel]:
            urgency[hazard.earlier] = max(urgency[hazard.earlier], urgency[kernel])
    return sorted(kernels, key=urgency.__getitem__, reverse=True)


def _best_grouping(order: list[Kernel], counts: list[int], planner: LaunchPlanner) -> list[Launch]:
    """Cuts the order into runs, each a launch, by dynamic programming."""
    remaining, first = {len(order): 0.0}, {}
    for start in reversed(range(len(order))):
        kernels = order[start : start + planner.costs.max_launch_kernels]
        options = (launch for count in counts for launch in planner.growing(kernels, count))
        first[start] = min(options, key=lambda launch: launch.time + remaining[start + len(launch.kernels)])
        remaining[start] = first[start].time + remaining[start + len(first[start].kernels)]
    launches, start = [], 0
    while start in first:
        launches.append(first[start])
        start += len(first[start].kernels)
    return launches


def _hoisted(launches: list[Launch], planner: LaunchPlanner) -> list[Launch]:
    """Whatever is not urgent has come last. Move it to earlier launches, where they have time to spare."""
    places = {kernel: place for place, launch in enumerate(launches) for kernel in launch.kernels}
    current = dict(enumerate(launches))
    for kernel, place in list(places.items()):
        home = current[place]
        others = [other for other in home.kernels if other is not kernel]
        rest = planner.launch(others, home.strips or 1) if others else None
        assert rest or not others
        saving = home.time - (rest.time if rest else 0)
        earliest = max((places[hazard.earlier] for hazard in planner.hazards[kernel]), default=0)
        moves = [
            (fuller.time - host.time, target, fuller)
            for target in range(earliest, min(place, earliest + planner.costs.launches_tried))
            if (host := current.get(target))
            if (fuller := planner.launch([*host.kernels, kernel], host.strips or 1))
        ]
        if moves and (best := min(moves))[0] <= saving:
            _, places[kernel], current[places[kernel]] = best
            if rest:
                current[place] = rest
            else:
                del current[place]
    return list(current.values())
