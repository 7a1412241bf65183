"""Take the README's screenshot of a running experiment. pytest collects this file only by name:

HPCNB_SCREENSHOTS=DIRECTORY pytest tests/browser/screenshot.py
"""

import re

from playwright.sync_api import expect

PROGRAM = """
import random, sys, time
seed, rate, size = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
rng, fitness = random.Random(f"{seed} {rate} {size}"), 0.1
delay_seconds = rng.uniform(0.06, 0.16)
for generation in range(10, 501, 10):
    time.sleep(delay_seconds)
    fitness += (1 - fitness) * rng.random() * 0.08
    print(f"generation {generation}/500: mean fitness {fitness:.3f}", flush=True)
    if rate >= 0.1 and size == 100 and rng.random() < 0.005:
        sys.exit(f"ValueError: extinct at step {generation}")
    if size == 1000 and rng.random() < 0.0012:
        sys.exit("MemoryError: cannot allocate the genealogy")
"""
RUNLIST = """%%runlist df
set dest_dir mutation-rates
set backend local
set slots 24
vary rate 0.001 0.01 0.1 0.5
vary size 100 1000
1..40 mut_${rate}_n$size python evolve.py $seed $rate $size
0 fit    sleep 5
0 plots  sleep 5
0 report sleep 5
after fit mut_*
after plots mut_*
after report fit plots"""


def test_save_dashboard_screenshots(lab):
    (lab.directory / "config").mkdir()
    (lab.directory / "config" / "evolve.py").write_text(PROGRAM)
    lab.create_notebook(
        "%load_ext hpcnb",
        RUNLIST,
        'hpcnb.submit(df, quiet=True)\nhpcnb.progress(df, pattern=r"generation (\\d+)/(\\d+)")',
    )
    lab.start_cells(0, 1, 2)
    view = lab.page.locator(".hpcnb-live")
    expect(view).to_contain_text("323 runs")
    view.get_by_text(re.compile(r"^1[7-9]\d of 323")).wait_for(timeout=200_000)
    view.locator("[data-pick^=cause]").first.click()
    lab.page.mouse.move(0, 0)
    lab.save_screenshots(view, "dashboard")
