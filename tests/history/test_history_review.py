"""What the console reviews with: one step, the end of an output, a diff from the image."""

import json

from support import wait_until


def test_one_step_is_read_by_its_id(server):
    with server.create(track=True) as box:
        step = box.run("touch a b c").step
        box.run("touch later")
        log = f"/api/v1/sandboxes/{box.id}/log"
        assert server.call("GET", f"{log}/{step}").json() == server.call("GET", log).json()[0]
        brief = server.call("GET", f"{log}/{step}?max_changes=1").json()
        assert (len(brief["changes"]), brief["change_count"]) == (1, 3)
        assert server.call("GET", f"{log}/nothing").status == 404


def test_the_tail_of_an_output_waits_for_nothing(server, box):
    command = box.start("head -c 5000000 /dev/zero; echo end; sleep 999")
    route = f"/api/v1/sandboxes/{box.id}/commands/{command.id}/tail"
    wait_until(lambda: server.call("GET", route).json()["text"].endswith("end\n"))
    tail = server.call("GET", route).json()
    assert (len(tail["text"]), tail["omitted"]) == (128 << 10, 5_000_004 - (128 << 10))


def test_a_diff_can_start_from_the_image(server, box):
    box.run("touch made")
    route = f"/api/v1/diff?from_image=true&sandbox={box.id}"
    lines = map(json.loads, server.call("GET", route).body.splitlines())
    assert [line["change"]["path"] for line in lines if "change" in line] == ["/workspace/made"]
    assert server.call("GET", f"{route}&from={box.id}").status == 400
