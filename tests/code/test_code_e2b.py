"""E2B's code interpreter SDKs, unchanged."""

import base64
import json
import threading
from pathlib import Path

import pytest

from support.paths import KERNELS
from support.waiting import wait_until

FOREVER = "import time; print('begun', flush=True); time.sleep(600)"


@pytest.fixture
def interpreter(e2b):
    from e2b_code_interpreter import Sandbox

    return Sandbox


@pytest.fixture
def sbx(interpreter):
    with interpreter.create(envs={"PLACE": "sandbox"}) as sbx:
        yield sbx


def test_results_and_callbacks(sbx, interpreter):
    out, err, results, failures = [], [], [], []
    code = "import sys; print('a\\u2028é'); print('b', file=sys.stderr); x = 'text'; x"
    first = sbx.run_code(code, on_stdout=out.append, on_stderr=err.append, on_result=results.append)
    assert (first.text, first.execution_count, first.results) == ("text", 1, results)
    assert (first.logs.stdout, first.logs.stderr) == (["a\u2028é\n"], ["b\n"])
    assert (out[0].line, err[0].error) == ("a\u2028é\n", True) and out[0].timestamp > 1e18
    failed = sbx.run_code("y", on_error=failures.append)
    assert failures == [failed.error] and failed.error.value == "name 'y' is not defined"

    place = "import os; os.getcwd() + ' ' + os.environ['PLACE']"
    assert sbx.run_code(place, envs={"PLACE": "run"}).text == "/home/user run"
    assert sbx.run_code(place).text == "/home/user sandbox"
    assert sbx.run_code("process.cwd()", language="js").text == "/home/user"
    assert sbx.run_code("echo $PLACE", language="bash").logs.stdout == ["sandbox\n"]

    indented = "\n    import pandas as pd\n    pd.DataFrame({'a': [1, 2]})\n    "
    assert sbx.run_code(indented).results[0].data == {"a": [1, 2]}
    assert sbx.run_code("{'a': 1}").results[0].json == {"a": 1}
    [raw] = sbx.run_code("display({'text/latex': 'x'}, raw=True)").results
    assert raw.formats() == ["latex"]
    [saved] = sbx.run_code("from PIL import Image; Image.new('L', (4, 4)).save('a.png')").results
    assert base64.b64decode(saved.png).startswith(b"\x89PNG")
    code = "import matplotlib.pyplot as plt; _, a = plt.subplots(5)\n"
    code += "a[0].plot([1, 2, 4]); a[1].scatter([1], [2]); a[2].bar(['k'], [3]); a[3].pie([1])\n"
    [figure] = sbx.run_code(code + "a[4].boxplot([1, 2, 3]); plt.show()").results
    kinds = [type(one).__name__ for one in figure.chart.elements]
    assert kinds == ["LineChart", "ScatterChart", "BarChart", "PieChart", "BoxAndWhiskerChart"]

    sbx.pause()
    assert interpreter.connect(sbx.sandbox_id).run_code("x").text == "text"


def test_contexts_with_private_ports(interpreter, e2b):
    from e2b import NotFoundException

    with interpreter.create(network={"allow_public_traffic": False}) as sbx:
        assert [one.language for one in sbx.list_code_contexts()] == ["python", "javascript"]
        sbx.restart_code_context(sbx.list_code_contexts()[0])
        context = sbx.create_code_context(cwd="/root")
        assert sbx.list_code_contexts()[-1] == context
        assert sbx.run_code("import os; os.getcwd()", context=context).text == "/root"
        sbx.restart_code_context(context)
        assert sbx.run_code("os", context=context).error.name == "NameError"
        sbx.remove_code_context(context)
        assert sbx.create_code_context(cwd="new/x", language="ts").cwd == "/home/user/new/x"
        with pytest.raises(NotFoundException):
            sbx.run_code("1", context=context)
        assert e2b.request("GET", "/contexts", None, {"Host": sbx.get_host(49999)}).status == 403


def test_a_timeout_interrupts_and_a_kill_is_told(sbx):
    from e2b import TimeoutException

    sbx.run_code("x = 1")
    with pytest.raises(TimeoutException):
        sbx.run_code(FOREVER, timeout=1)
    assert sbx.run_code("x", timeout=10).text == "1"
    with pytest.raises(TimeoutException, match="killed"):
        sbx.run_code(FOREVER, on_stdout=lambda _: threading.Thread(target=sbx.kill).start())


async def test_async(e2b):
    from e2b_code_interpreter import AsyncSandbox

    async with await AsyncSandbox.create() as sbx:
        context = await sbx.create_code_context(language="ts")
        assert (await sbx.run_code("(1 as number) + 1", context=context)).text == "2"


def test_the_port_by_its_host(sbx, e2b):
    host, body = {"Host": sbx.get_host(49999)}, json.dumps({"code": "echo hi", "language": "bash"})
    assert e2b.request("GET", "/health", None, host).status == 200
    for token in [{}, {"X-Access-Token": "wrong"}]:
        assert e2b.request("POST", "/execute", body, host | token).status == 401
    for token in [{}, {"X-Access-Token": "wrong"}, {"E2B-Traffic-Access-Token": "wrong"}]:
        assert e2b.request("GET", "/contexts", None, host | token).status == 401
        assert e2b.request("POST", "/contexts", "{}", host | token).status == 401
        assert e2b.request("POST", "/contexts/python/restart", None, host | token).status == 401
        assert e2b.request("DELETE", "/contexts/python", None, host | token).status == 401
    assert len(type(sbx).connect(sbx.sandbox_id).list_code_contexts()) == 2
    reply = e2b.request("POST", "/execute", body, host | {"X-Access-Token": sbx._envd_access_token})
    assert json.loads(reply.body.splitlines()[-1]) == {"type": "end_of_execution"}

    # A program that listens there has the port.
    sbx.files.write("health", "its own")
    sbx.commands.run("python3 -m http.server 49999", background=True)
    wait_until(lambda: e2b.request("GET", "/health", None, host).body == b"its own")


def test_contexts_need_a_token_whatever_the_template(sbx, interpreter, e2b):
    with interpreter.create(sbx.create_snapshot().snapshot_id) as own:
        assert len(own.list_code_contexts()) == 2
        with interpreter.create("base") as base:
            for one in own, base:
                host = {"Host": one.get_host(49999)}
                assert e2b.request("GET", "/contexts", None, host).status == 401


def test_with_no_template_it_is_the_host_image(start_server, e2b_of):
    from e2b import SandboxException
    from e2b_code_interpreter import Sandbox

    with e2b_of(start_server()).in_this_process(), Sandbox.create() as sbx:
        assert sbx.commands.run("ls -d /code").stdout == "/code\n"
        with pytest.raises(SandboxException, match="sandbank image build"):
            sbx.run_code("1", language="cobol")


def test_javascript(e2b):
    script = Path(__file__).with_name("scripts") / "tour.mjs"
    assert e2b.javascript(script, cwd=KERNELS) == "toured\n"
