"""Widgets in real kernels of both of ipykernel's current major versions."""

import os
import shutil
import subprocess
import sys

import ipykernel
import pytest

from browser.kernels import filter_messages, start_kernel

WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
SUBMIT_CELL = """
import threading, hpcnb
df = hpcnb.sweep("a", "until [ -e ../../release ]; do sleep 0.05; done; test -e ../../fixed", [1])
hpcnb.submit(df, quiet=True);
"""
BLOCKING_CELL = "import os, time\nwhile not os.path.exists('unblock'): time.sleep(0.05)"
COUNT_POLLERS_CELL = """
print(sum(thread.name.startswith("hpcnb poller") for thread in threading.enumerate()))
"""
JOIN_POLLERS_CELL = """
for thread in threading.enumerate():
    if thread.name.startswith("hpcnb poller"):
        thread.join(60)
"""


@pytest.fixture(params=[6, 7])
def kernel(request, working_directory, tmp_path_factory):
    major_version, environment = request.param, dict(os.environ)
    if ipykernel.version_info[0] != major_version:
        if not os.environ.get("CI"):
            pytest.skip(f"it downloads ipykernel {major_version}; set CI=1 to run it")
        target_directory = environment["PYTHONPATH"] = str(tmp_path_factory.mktemp("ipykernel"))
        pip = ["uv", "pip"] if shutil.which("uv") else [sys.executable, "-m", "pip"]
        packages = [f"ipykernel=={major_version}.*", "nest-asyncio", "nest-asyncio2"]
        command = [*pip, "install", "--no-deps", "--target", target_directory, *packages]
        subprocess.run(command, check=True)
    with start_kernel(working_directory, env=environment) as kernel:
        version_text = kernel.capture_output("import ipykernel; print(ipykernel.version_info[0])")
        assert version_text == str(major_version)
        yield kernel


def wait_for_message(kernel, message_type, expected_text):
    return kernel.receive_until(
        lambda message: (
            message["msg_type"] == message_type and expected_text in str(message["content"])
        )
    )


def test_a_dashboard_updates_in_the_background_and_prints_nothing(kernel, working_directory):
    kernel.run_cell(SUBMIT_CELL)
    for _ in range(6):
        messages = kernel.run_cell("hpcnb.progress(df)", cell_id="dashboard")
    assert kernel.capture_output(COUNT_POLLERS_CELL) == "1"
    assert not filter_messages(messages, "stream")

    # A front end without widgets shows the timestamped static copy, and nothing for the widget.
    static_copy, widget = filter_messages(messages, "display_data", "execute_result")
    assert WIDGET_MIME_TYPE in widget["content"]["data"]
    assert WIDGET_MIME_TYPE not in static_copy["content"]["data"]
    assert widget["content"]["data"]["text/html"] == "<span></span>"
    assert "As of 20" in static_copy["content"]["data"]["text/html"]

    first_index = len(kernel.messages)
    request_id = kernel.start_cell(BLOCKING_CELL)
    kernel.receive_until(lambda message: message["parent_header"].get("msg_id") == request_id)
    (working_directory / "release").touch()
    wait_for_message(kernel, "comm_msg", "1 failed")
    update = wait_for_message(kernel, "update_display_data", "1 failed")
    assert update["content"]["transient"] == static_copy["content"]["transient"]
    (working_directory / "unblock").touch()
    assert kernel.capture_output(JOIN_POLLERS_CELL + COUNT_POLLERS_CELL) == "0"

    # Polling has stopped, and resumes after a cell that resubmits.
    (working_directory / "fixed").touch()
    kernel.run_cell("hpcnb.resubmit(df, quiet=True);")
    wait_for_message(kernel, "update_display_data", "1 of 1 done")
    outputs = filter_messages(kernel.messages[first_index:], "stream", "display_data", "error")
    assert "".join(message["content"]["text"] for message in outputs) == "0\n"
