"""Print the mean final fitness of each condition in a results directory."""

import csv
import statistics
import sys
from collections import defaultdict
from pathlib import Path

final_fitness_by_name = defaultdict(list)
for path in sorted(Path(sys.argv[1]).glob("mut_*/fitness.csv")):
    name, _, seed = path.parent.name.rpartition("_")
    if seed.isdecimal():  # a backup's name ends in _bak
        *_, last_row = csv.DictReader(path.read_text().splitlines())
        final_fitness_by_name[name].append(float(last_row["fitness"]))
for name, values in final_fitness_by_name.items():
    print(f"{name}: {statistics.mean(values):.3f} over {len(values)} seeds")
