import json

import numpy as np
import pytest

from hpcnb import telemetry
from hpcnb.cli.main import main
from support import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::hpcnb.telemetry.TelemetryWarning")


def find_panels(figure, title):
    return [axes for axes in figure.axes if axes.get_title("left").startswith(title)]


def collect_texts(figure):
    text_artists = figure.findobj(lambda artist: hasattr(artist, "get_text"))
    return {artist.get_text() for artist in text_artists}


def test_downsampling_a_long_job_preserves_its_exact_peak(job_files):
    for host, peak_index in (("a", 5001), ("b", 5003)):
        job_files.write_stream(host, [390 if index == peak_index else 10 for index in range(9000)])
    (cpu_panel,) = find_panels(telemetry.load(".", 7).chart(), "CPU")
    top_vertices = cpu_panel.collections[-1].get_paths()[0].vertices
    assert len(cpu_panel.collections) == 2 and len(top_vertices) < 2000
    assert top_vertices[:, 1].max() == pytest.approx(4)
    assert list(cpu_panel.lines[-1].get_ydata()) == [8, 8]  # the requested CPUs


def test_a_straggler_and_a_missing_node_are_marked(job_files):
    job_files.write_manifest("a", "slow", "absent")
    gpu_columns = {"gpu_utilization": [[50, 25]] * 10, "gpu_memory_used": [[1, 1]] * 10}
    job_files.write_stream("a", [400] * 5 + [0] * 5, **gpu_columns)
    job_files.write_stream("slow", [400] * 10)
    job = telemetry.load(".", 7)
    chart, heatmap = job.chart(), job.heatmap()
    assert {"missing from the totals: absent", "absent (missing)"} <= collect_texts(chart)
    assert find_panels(chart, "GPU (busy GPUs, whole nodes)")
    assert "absent (missing)" in collect_texts(heatmap)
    cells = heatmap.axes[0].images[0].get_array().filled(np.nan)
    np.testing.assert_allclose(cells[:, -1], [0, 4, np.nan])
    with pytest.raises(telemetry.TelemetryError, match="cpu_pct_sum"):
        job.heatmap("cpu")


def test_gpu_values_that_are_not_reported_are_missing(job_files):
    memory = [[None, None]] * 5 + [[4, None]] * 5
    job_files.write_stream(
        "a", [400] * 10, gpu_utilization=[[None, None]] * 10, gpu_memory_used=memory
    )
    job = telemetry.load(".", 7)
    series, chart = job.series(), job.chart()
    assert "gpu_pct_sum" not in series and series["cpu_pct_sum"].notna().all()
    np.testing.assert_allclose(series["gpu_mem_bytes"].iloc[[0, -1]], [np.nan, 4])
    assert find_panels(chart, "GPU memory") and not find_panels(chart, "GPU (busy")


def test_two_jobs_share_their_scales(job_files):
    job_files.write_stream("a", [100] * 4, job_id="1")
    job_files.write_stream("a", [900] * 8, job_id="2")
    figure = telemetry.compare(telemetry.load(".", 1), {"new $x$": telemetry.load(".", 2)})
    left, right = find_panels(figure, "CPU")
    assert left.get_ylim() == right.get_ylim() and left.get_ylim()[1] >= 9
    assert left.get_xlim() == right.get_xlim() == (0, 4)
    assert {"Job 1", "new $x$"} <= collect_texts(figure)


def test_a_widget_created_before_the_first_sample_updates(job_files, monkeypatch):
    monkeypatch.setattr("hpcnb.telemetry.views.live_view.REFRESH_INTERVAL_SECONDS", 0.05)
    job_files.write_manifest("<b>")
    view = telemetry.load(".").widget()
    initial_png = view.charts.value
    path = job_files.write_stream("<b>", [100] * 2, exit_status=None)
    with path.open("a") as stream:
        print(json.dumps({"event": "job_end", "exit_status": 0}), file=stream)
    wait_until(lambda: "Next request" in view.text.value)
    assert view.charts.value != initial_png and not view.refresh()


def test_a_job_displays_with_a_static_copy_that_escapes_names(job_files):
    job_files.write_manifest("a", "<script>")
    job_files.write_stream("a", [100] * 2)
    bundle = telemetry.load(".")._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in bundle
    assert "&lt;script&gt;" in bundle["text/html"] and "<script>" not in bundle["text/html"]
    assert bundle["text/html"].count("data:image/png") == 2


def test_the_command_reports_and_saves_a_chart(job_files, capsys):
    job_files.write_stream("a", [100] * 4)
    assert main(["telemetry", "report", ".", "--chart", "usage.png"]) == 0
    assert "2.0 core-seconds, 25 % of its CPUs" in capsys.readouterr().out
    assert (job_files.directory / "usage.png").read_bytes().startswith(b"\x89PNG")
